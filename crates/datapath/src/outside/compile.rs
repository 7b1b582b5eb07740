//! Builds a C file with clang, against the headers that this program carries.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use super::{FunctionFile, Mistake, describe, division, function, mistake};

macro_rules! files {
    ($($to:literal = $from:literal),+ $(,)?) => {
        [$(($to, include_str!(concat!("../../c/", $from)))),+]
    };
}

/// What a build sees. Of the engines that is `abi.h`, and no more.
const FILES: &[(&str, &str)] = &files![
    "twinpath/address.h" = "include/twinpath/address.h",
    "twinpath/checksum.h" = "include/twinpath/checksum.h",
    "twinpath/function.h" = "include/twinpath/function.h",
    "twinpath/hash.h" = "include/twinpath/hash.h",
    "twinpath/rewrite.h" = "include/twinpath/rewrite.h",
    "twinpath/shared.h" = "include/twinpath/shared.h",
    "twinpath/table.h" = "include/twinpath/table.h",
    "twinpath/table_layout.h" = "include/twinpath/table_layout.h",
    "twinpath/types.h" = "include/twinpath/types.h",
    "twinpath/wire.h" = "include/twinpath/wire.h",
    "twinpath/platform/bpf.h" = "include/twinpath/platform/bpf.h",
    "twinpath/platform/native.h" = "include/twinpath/platform/native.h",
    "twinpath/platform/xdp.h" = "include/twinpath/platform/xdp.h",
    "twinpath/platform/context.h" = "outside/context.h",
    "twinpath/engine.h" = "outside/abi.h",
    "linux/bpf.h" = "outside/bpf.h",
    "checked.h" = "outside/checked.h",
    "describe.c" = "outside/describe.c",
    "guest.c" = "outside/guest.c",
    "native.c" = "engines/native.c",
];
const BATCH_H: (&str, &str) = ("twinpath/platform/batch.h", "#include \"../engine.h\"\n");

const COMMON: &str = "-std=gnu11 -O2 -fno-strict-aliasing -fno-stack-protector -nostdlibinc -I. \
    -DTP_OUTSIDE -fno-crash-diagnostics -Wall -Werror=implicit-function-declaration \
    -Werror=return-type -Werror=incompatible-pointer-types -Werror=int-conversion \
    -Werror=uninitialized -Werror=division-by-zero";
/// The headers' paths stay relative, which is how a refusal tells the author's lines from theirs.
const BPF: &str = "-target bpfel -mcpu=v3 -g -fdebug-compilation-dir=. -c";
const NATIVE: &str = "-w -fPIC -shared -nostdlib -Wl,-Bsymbolic -DTP_SYMBOL=tp_outside \
    -DTP_SOURCE=\"checked.h\"";
const UNOPTIMISED: &str = "-w -S -emit-llvm -Xclang -disable-llvm-passes";

pub(super) fn unlinkable(messages: String) -> Mistake {
    let missing = messages.split_once("extern symbol '");
    let message = match missing.and_then(|(_, rest)| rest.split_once('\'')) {
        Some((name, _)) => format!("the function needs `{name}`, which BPF does not have"),
        None => format!("the BPF build cannot be linked:\n{messages}"),
    };
    let help = "a function can call only what its own file and twinpath's headers define";
    mistake(message, help)
}

/// Builds `source` for both engines. Gives clang's warnings too.
pub fn compile(source: &Path) -> Result<(FunctionFile, String), Mistake> {
    let unreadable = |cause: io::Error| {
        let help = "name the function's C file; `twinpath new NAME` writes one";
        mistake(format!("cannot read {}: {cause}", source.display()), help)
    };
    fs::read(source).map_err(unreadable)?;
    let source = std::path::absolute(source).map_err(unreadable)?;
    let Some(author) = source.to_str().filter(|path| !path.contains(['"', '\n'])) else {
        let message = format!("C cannot include a file named {source:?}");
        return Err(mistake(message, "rename it, or its folder"));
    };
    let no_room = |cause: io::Error| {
        let help = "set TMPDIR to a folder that you can write";
        mistake(format!("cannot use a temporary folder: {cause}"), help)
    };
    let folder = tempfile::tempdir().map_err(no_room)?;
    for (name, text) in FILES.iter().chain([&BATCH_H]) {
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
    let (bpf, warnings) = clang(&[BPF, "guest.c"])?;
    let (described, _) = clang(&[BPF, "-w describe.c"])?;
    let name = source.file_stem().unwrap_or_default().to_string_lossy();
    let manifest = describe::manifest(&name, &described)?;
    function::link(&bpf)?;
    describe::refuse_variables(&bpf)?;
    // Mistakes are best told from the C, so the BPF half has been built from that first.
    let guarded = |flags, source| {
        let (module, _) = clang(&[flags, UNOPTIMISED, source])?;
        let Some(module) = division::guard(&String::from_utf8_lossy(&module))? else {
            return Ok(None);
        };
        fs::write(folder.path().join("guarded.ll"), module).map_err(no_room)?;
        clang(&[flags, "-w guarded.ll"]).map(|(built, _)| Some(built))
    };
    let bpf = guarded(BPF, "guest.c")?.unwrap_or(bpf);
    let native = match guarded(NATIVE, "native.c")? {
        Some(native) => native,
        None => clang(&[NATIVE, "native.c"])?.0,
    };
    Ok((
        FunctionFile {
            manifest,
            bpf,
            native,
        },
        warnings,
    ))
}

fn refusal(author: &str, said: &str) -> Mistake {
    let first = said.lines().find(|line| line.contains("error: "));
    if first.is_some_and(|it| it.contains("checked.h:") && it.contains("identifier 'tp_steps'")) {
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
        "mend the first error; docs/functions.md lists what a function can call",
        |(_, cure)| cure,
    )
}
