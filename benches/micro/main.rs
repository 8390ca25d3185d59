//! Benchmarks of single parts: `cargo bench --bench micro -- [kernels|decoders|tokenizer]`.

mod bare_loop;
mod decoders;
mod kernels;
mod tokenizer;

fn main() {
    divan::main();
}
