use std::process::ExitCode;

fn main() -> ExitCode {
    lim_imatrix::cli::main(std::env::args_os())
}
