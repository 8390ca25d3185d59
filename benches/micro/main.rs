//! Benchmarks of single parts: `cargo bench --bench micro -- [kernels|decoders|tokenizer]`.

mod decoders;
mod kernels;
mod tokenizer;

fn main() {
    divan::main();
}
