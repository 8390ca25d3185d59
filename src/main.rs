use std::process::ExitCode;

fn main() -> ExitCode {
    // On Windows no shell expands globs, so this does.
    lim_imatrix::cli::main(wild::args_os())
}
