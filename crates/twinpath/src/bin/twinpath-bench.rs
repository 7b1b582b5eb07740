//! The program that `twinpath bench` and `twinpath demo` run.

fn main() -> std::process::ExitCode {
    twinpath_bench::main()
}
