//! Compiles each function for BPF and for the host, and generates Rust from the shared headers.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

/// Each has a folder for a function's crate, and in that `c/`. Every C file there is a function.
const FUNCTIONS: &str = "../../functions";

/// The stages that are no functions, and whether each is a BPF program of its own.
const STAGES: [(&str, bool); 5] = [
    ("c/core/ingress.c", false),
    ("c/core/reparse.c", false),
    ("c/core/egress.c", true),
    ("c/core/nothing.c", true),
    // Only for `bench functions`, which times it beside the same file as a plugin.
    ("../../examples/rate-limiter/limiter.c", true),
];

fn function_folders() -> Vec<PathBuf> {
    let folders = files_in(FUNCTIONS, "").into_iter().map(|it| it.join("c"));
    folders.filter(|it| it.is_dir()).collect()
}

fn main() {
    println!("cargo::rerun-if-changed=c");
    // A new function changes the lock file.
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    for folder in function_folders() {
        println!("cargo::rerun-if-changed={}", folder.display());
    }
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    let mut jobs = vec![
        bpf(&out, "reinject", "engines/reinject.c"),
        bpf(&out, "postrouting", "engines/postrouting.c"),
        bpf(&out, "uplink", "engines/uplink.c"),
        bpf(&out, "port", "engines/port.c"),
        bpf(&out, "pass", "engines/pass.c"),
        bpf(&out, "fallback", "engines/fallback.c"),
        bpf(&out, "headroom", "engines/headroom.c"),
        bpf(&out, "sampler", "engines/sampler.c"),
        bpf(&out, "tap", "engines/tap.c"),
        bpf(&out, "lower", "engines/lower.c"),
        bpf(&out, "driver", "bench/driver.c"),
        bpf(&out, "baseline", "bench/baseline.c"),
        bpf(&out, "wire", "bench/wire.c"),
    ];
    let mut handover = bpf(&out, "handover", "engines/xdp.c");
    handover.arg("-DTP_SOURCE=\"../core/handover.c\"");
    jobs.push(handover);
    let mut ipsec = bpf(&out, "ipsec_out", "engines/tc.c");
    ipsec.arg("-DTP_SOURCE=\"../core/ipsec_out.c\"");
    jobs.push(ipsec);
    let mut objects = Vec::new();
    let mut native = |name: &str, source: &str| {
        objects.push(out.join(format!("{name}.o")));
        host(&out, name, source)
    };
    jobs.push(native("chain", "engines/chain.c"));
    jobs.push(native("merge", "engines/merge.c"));
    jobs.push(native("control", "engines/control.c"));
    let functions = function_folders()
        .into_iter()
        .flat_map(|it| files_in(it, ".c"));
    let stages = STAGES.map(|(path, is_program)| (PathBuf::from(path), is_program));
    let mut statics = String::new();
    for (path, is_program) in stages.into_iter().chain(functions.map(|it| (it, true))) {
        println!("cargo::rerun-if-changed={}", path.display());
        let name = &path.file_stem().expect("a file").to_string_lossy();
        let source = fs::read_to_string(&path).expect("a C file");
        let mut builds = vec![native(name, "engines/native.c")];
        let mut object = |name: &str, engine| {
            builds.push(bpf(&out, name, engine));
            format!("include_bytes!({:?})", out.join(format!("{name}.bpf.o")))
        };
        let xdp = is_program.then(|| object(name, "engines/xdp.c"));
        let tc = (source.contains(".outbound ="))
            .then(|| format!("Some({})", object(&format!("{name}.tc"), "engines/tc.c")));
        statics += &format!(
            "pub static {}: Function = function!({name:?}, tp_function_{name}, {}, {});\n",
            name.to_uppercase(),
            xdp.as_deref().unwrap_or("&[]"),
            tc.as_deref().unwrap_or("None"),
        );
        for mut build in builds {
            build.arg(format!("-DTP_SOURCE=\"../../{}\"", path.display()));
            build.arg(format!("-DTP_SYMBOL=tp_function_{name}"));
            jobs.push(build);
        }
    }
    fs::write(out.join("functions.rs"), statics).expect("OUT_DIR is writable");
    thread::scope(|scope| {
        for job in jobs {
            scope.spawn(|| run(job));
        }
    });
    cc::Build::new()
        .objects(objects)
        .compile("twinpath_datapath");
    if sanitized() {
        link_sanitizers();
    }
    generate_layout(&out);
    generate_entry(&out);
    list_plugin_headers(&out);
}

fn var(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn sanitized() -> bool {
    env::var_os("CARGO_FEATURE_SANITIZE").is_some()
}

fn clang() -> Command {
    Command::new(env::var_os("CLANG").unwrap_or("clang".into()))
}

fn compile(source: &str, object: PathBuf) -> Command {
    let mut clang = clang();
    clang.args([
        "-std=gnu11",
        "-O2",
        "-fno-strict-aliasing",
        "-Ic/include",
        "-iquotec",
    ]);
    clang.args(["-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter"]);
    // A warning that a later clang invents must not stop somebody's `cargo install`.
    if var("PROFILE") == "debug" {
        clang.arg("-Werror");
    }
    clang.arg("-c").arg(Path::new("c").join(source));
    clang.arg("-o").arg(object);
    clang
}

fn bpf(out: &Path, name: &str, source: &str) -> Command {
    let arch = var("CARGO_CFG_TARGET_ARCH");
    let mut clang = compile(source, out.join(format!("{name}.bpf.o")));
    clang.args(["-target", "bpfel", "-mcpu=v3", "-g", "-fno-stack-protector"]);
    clang
        .arg("-idirafter")
        .arg(format!("/usr/include/{arch}-linux-gnu"));
    if arch == "x86_64" {
        clang.arg("-DTP_HOST_X86");
    }
    clang
}

fn host(out: &Path, name: &str, source: &str) -> Command {
    let mut clang = compile(source, out.join(format!("{name}.o")));
    clang.args(["-target", &var("TARGET"), "-fPIC"]);
    if sanitized() {
        clang.args([
            "-g",
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
        ]);
    }
    clang
}

fn run(mut clang: Command) -> String {
    let output = clang
        .output()
        .unwrap_or_else(|error| panic!("cannot run clang ({error}): `apt-get install clang`"));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The static runtime has both sanitizers, and takes over `malloc` for Rust's buffers too.
fn link_sanitizers() {
    let library = format!("clang_rt.asan-{}", var("CARGO_CFG_TARGET_ARCH"));
    let mut query = clang();
    query.arg(format!("-print-file-name=lib{library}.a"));
    let path = PathBuf::from(run(query));
    assert!(
        path.is_absolute(),
        "clang has no sanitizer runtime: run scripts/install-deps"
    );
    let folder = path.parent().expect("an absolute path to a file");
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=static:+whole-archive,-bundle={library}");
}

fn bindings() -> bindgen::Builder {
    bindgen::builder()
        .clang_args(["-Ic", "-Ic/include"])
        .prepend_enum_name(false)
        .derive_debug(false)
        .generate_comments(false)
}

fn files_in(folder: impl AsRef<Path>, ending: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).expect("a folder of this crate");
    let paths = files.map(|file| file.expect("a readable folder").path());
    let mut paths = Vec::from_iter(paths.filter(|it| it.to_string_lossy().ends_with(ending)));
    paths.sort();
    paths
}

/// The structs in shared memory: `engine.h` and every `*_layout.h`.
fn generate_layout(out: &Path) {
    let mut headers = vec![PathBuf::from("c/include/twinpath/engine.h")];
    let own = ["c/include/twinpath", "c/bench", "c/core", "c/conntrack"].map(PathBuf::from);
    for folder in own.into_iter().chain(function_folders()) {
        headers.extend(files_in(folder, "_layout.h"));
    }
    headers.sort();
    let includes: String = headers
        .iter()
        .map(|path| format!("#include \"{}\"\n", path.display()))
        .collect();
    let mut code = bindings()
        .header_contents("layout.h", &includes)
        .allowlist_file(r".*(_layout|engine|types)\.h")
        // No padding, and integers only, is what makes these plain data.
        .clang_args(["-I.", "-Werror=padded"])
        .generate()
        .expect("the layout headers compile")
        .to_string();
    assert!(
        !code.contains("*mut") && !code.contains(": bool"),
        "a layout holds only integers"
    );
    let words: Vec<&str> = code.split_whitespace().collect();
    let plain: String = words
        .windows(3)
        .filter(|w| w[0] == "pub" && matches!(w[1], "struct" | "union"))
        .map(|w| w[2])
        .map(|name| {
            format!(
                "unsafe impl bytemuck::Zeroable for {name} {{}}\n\
                 unsafe impl bytemuck::Pod for {name} {{}}\n"
            )
        })
        .collect();
    code.push_str(&plain);
    fs::write(out.join("layout.rs"), code).expect("OUT_DIR is writable");
}

fn generate_entry(out: &Path) {
    bindings()
        .header("c/engines/entry.h")
        .allowlist_file(r".*(batch|entry)\.h")
        .allowlist_recursively(false)
        .generate()
        .expect("entry.h compiles")
        .write_to_file(out.join("entry.rs"))
        .expect("OUT_DIR is writable");
}

/// All that a plugin is compiled with, as Rust: the path under `c/` and the text of each file.
fn list_plugin_headers(out: &Path) {
    let mut paths = [
        "engines/native.c",
        "engines/xdp.c",
        "plugin/describe.c",
        "plugin/plugin.c",
    ]
    .map(|path| Path::new("c").join(path))
    .to_vec();
    for folder in [
        "core",
        "include/twinpath",
        "include/twinpath/platform",
        "plugin",
        "plugin/linux",
    ] {
        paths.extend(files_in(format!("c/{folder}"), ".h"));
    }
    paths.sort();
    let entries = paths.iter().map(|path| {
        let text = fs::read_to_string(path).expect("a file of this crate");
        format!(
            "({:?}, {text:?}),\n",
            path.strip_prefix("c").expect("it is in there")
        )
    });
    let code = format!("&[{}]", entries.collect::<String>());
    fs::write(out.join("plugin_headers.rs"), code).expect("OUT_DIR is writable");
}
