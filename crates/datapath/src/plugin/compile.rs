//! Builds a C file with clang, against the headers that this program carries.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, io};

use super::source::Source;
use super::{FunctionFile, Mistake, describe, division, file, mistake};

/// By their paths under `c/`.
const HEADERS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/plugin_headers.rs"));

const COMMON: &str = "-std=gnu11 -O2 -fno-strict-aliasing -fno-stack-protector -nostdlibinc \
    -Iinclude -Iplugin -ivfsoverlay overlay.json -Xclang -header-include-file -Xclang included \
    -fno-crash-diagnostics -Wall -Werror=implicit-function-declaration -Werror=return-type \
    -Werror=incompatible-pointer-types -Werror=int-conversion -Werror=uninitialized \
    -Werror=division-by-zero -Qunused-arguments";
/// The headers' paths stay relative, which is how a refusal tells the author's lines from theirs.
const BPF: &str = "-target bpfel -mcpu=v3 -g -fdebug-compilation-dir=. -c";
const NATIVE: &str = "-w -fPIC -shared -nostdlib -Wl,-Bsymbolic";
const UNOPTIMISED: &str = "-S -emit-llvm -Xclang -disable-llvm-passes";
const PLUGIN: &str = "plugin/plugin.c";

/// Of all that goes into a build beside the author's files.
pub(super) static FINGERPRINT: LazyLock<u32> = LazyLock::new(|| {
    let mut sum = crc32fast::Hasher::new();
    let texts = HEADERS.iter().flat_map(|(path, text)| [*path, *text]);
    (texts.chain([COMMON, BPF, NATIVE])).for_each(|text| sum.update(text.as_bytes()));
    sum.finalize()
});

pub(super) fn unlinkable(messages: String) -> Mistake {
    let missing = messages.split_once("extern '");
    let message = match missing.and_then(|(_, rest)| rest.split_once('\'')) {
        Some((name, _)) => format!("the function needs `{name}`, which BPF does not have"),
        None => format!("the BPF build cannot be linked:\n{messages}"),
    };
    let help = "a function can call only what its own file and twinpath's headers define";
    mistake(message, help)
}

/// Builds a C file, or the source that a built file holds, for both engines. Gives clang's
/// warnings too.
pub fn compile(path: &Path) -> Result<(FunctionFile, String), Mistake> {
    let unreadable = |cause: io::Error| {
        let help = "name the function's C file; `twinpath new NAME` writes one";
        mistake(format!("cannot read {}: {cause}", path.display()), help)
    };
    let mut source = if FunctionFile::is_at(path) {
        file::source_in(path)?
    } else {
        let bytes = fs::read(path).map_err(unreadable)?;
        let main = std::path::absolute(path).map_err(unreadable)?;
        let main = main.to_string_lossy().into_owned();
        let files = [(main.clone(), bytes)].into();
        Source { main, files }
    };
    let author = &source.main.clone();
    if author.contains(['"', '\n']) {
        let message = format!("C cannot include a file named {author:?}");
        return Err(mistake(message, "rename it, or its folder"));
    }
    let no_room = |cause: io::Error| {
        let help = "set TMPDIR to a folder that you can write";
        mistake(format!("cannot use a temporary folder: {cause}"), help)
    };
    let folder = tempfile::tempdir().map_err(no_room)?;
    let overlay = source.overlay(folder.path()).map_err(no_room)?;
    for (name, text) in HEADERS.iter().chain([&("overlay.json", &*overlay)]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in the folder")).map_err(no_room)?;
        fs::write(path, text).map_err(no_room)?;
    }
    let clang = |flags: &[&str]| {
        let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
        clang.current_dir(&folder).args(COMMON.split_whitespace());
        clang.args(cfg!(target_arch = "x86_64").then_some("-DTP_HOST_X86"));
        clang.args(flags.iter().flat_map(|flags| flags.split_whitespace()));
        clang
            .arg(format!("-DTP_AUTHOR=\"{author}\""))
            .args(["-o", "built"]);
        let output = clang.output().map_err(|cause| {
            let help = "install clang 14 or later, and a linker: `apt-get install clang binutils`";
            mistake(format!("cannot run clang: {cause}"), help)
        })?;
        let said = String::from_utf8_lossy(&output.stderr);
        // Clang reports what BPF cannot do as a crash of its own, after one line that tells.
        let said = said
            .lines()
            .take_while(|line| !line.starts_with("PLEASE submit"));
        let noise = [
            "In file included from",
            "fatal error: error in backend: Cannot",
            "In function: ",
        ];
        let said = said.filter(|line| {
            !line.trim_start().starts_with("0x") && !noise.iter().any(|it| line.starts_with(it))
        });
        let said = said.collect::<Vec<_>>().join("\n");
        if !output.status.success() {
            return Err(refusal(author, &said));
        }
        Ok((
            fs::read(folder.path().join("built")).map_err(no_room)?,
            said,
        ))
    };
    let build = |flags| {
        let (module, warnings) = clang(&[flags, UNOPTIMISED, PLUGIN])?;
        let Some(module) = division::guard(&String::from_utf8_lossy(&module))? else {
            return clang(&[flags, PLUGIN]);
        };
        fs::write(folder.path().join("guarded.ll"), module).map_err(no_room)?;
        // Mistakes are best told from the C.
        let told = |mistake| clang(&[flags, PLUGIN]).err().unwrap_or(mistake);
        let (built, _) = clang(&[flags, "-w guarded.ll"]).map_err(told)?;
        Ok((built, warnings))
    };
    let (bpf, warnings) = build(BPF)?;
    let (described, _) = clang(&[BPF, "-w plugin/describe.c"])?;
    let name = Path::new(author).file_stem().unwrap_or_default();
    let manifest = describe::manifest(&name.to_string_lossy(), &described)?;
    describe::refuse_variables(&bpf)?;
    let (native, _) = build(NATIVE)?;
    let included = fs::read(folder.path().join("included")).map_err(no_room)?;
    (source.add_included(&String::from_utf8_lossy(&included))).map_err(unreadable)?;
    let file = FunctionFile {
        manifest,
        bpf,
        native,
        source,
    };
    Ok((file, warnings))
}

fn refusal(author: &str, said: &str) -> Mistake {
    let first = said.lines().find(|line| line.contains("error: "));
    if first.is_some_and(|it| it.starts_with(PLUGIN) && it.contains("identifier 'tp_steps'")) {
        let help = "end the file with `TP_FUNCTION(.act = ...);`";
        return mistake(format!("{author} has no TP_FUNCTION"), help);
    }
    mistake(format!("clang cannot build {author}:\n{said}"), cure(said))
}

fn cure(said: &str) -> &'static str {
    [
        (
            "file not found",
            "there is no C library: include only twinpath's headers, and your own",
        ),
        (
            "stack limit",
            "BPF has 512 bytes of stack: keep large things in TP_SCRATCH or an array",
        ),
        ("signed division", "BPF divides only unsigned numbers"),
        (
            "library function",
            "there is no C library, but __builtin_memcpy, __builtin_memset and __builtin_memcmp \
             work with a constant size",
        ),
        (
            "tp_data_of_a_variable_size",
            "ask for a fixed number of bytes at a time; the offset may vary",
        ),
        (
            "linker command failed",
            "install a linker: `apt-get install binutils`",
        ),
        (
            "Executable \"ld",
            "install a linker: `apt-get install binutils`",
        ),
    ]
    .into_iter()
    .find(|(sign, _)| said.contains(sign))
    .map_or(
        "mend the first error; docs/plugins.md lists what a function can call",
        |(_, cure)| cure,
    )
}
