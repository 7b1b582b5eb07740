//! The program that `twinpath bench` and `twinpath demo` run.

fn main() -> std::process::ExitCode {
    twinpath_core::kind::register(twinpath::BUILT_IN.into());
    twinpath_bench::main()
}
