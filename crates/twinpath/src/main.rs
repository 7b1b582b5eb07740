//! The `twinpath` program, with the built-in functions.

fn main() -> std::process::ExitCode {
    twinpath::main()
}
