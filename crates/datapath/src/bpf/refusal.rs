//! Turns the verifier's log into a line of the author's source, and a likely cause.

/// A line of C.
pub(super) struct Line {
    /// Its instructions run from here to those of the next line.
    pub first_insn: u32,
    pub file: String,
    pub number: u32,
    pub text: String,
}

const LOOP: &str = "a loop has no bound that the verifier can see, or too many paths: count up to \
    a small constant, as in `for (u32 i = 0; i < 64 && ...; i++)`";
const INDEX: &str = "an index may be out of bounds: compare it with the array's length just before \
    its use, or mask it";

/// Words of the verifier's, and what usually lies behind them.
const CAUSES: &[(&[&str], &str)] = &[
    (
        &["_or_null"],
        "a lookup can give NULL: test the pointer before using it",
    ),
    (
        &["access to packet", "outside of the packet", "pkt pointer"],
        "the frame may be shorter than this: test what tp_data() gives for NULL, and stay within \
         the size that you asked it for",
    ),
    (
        &["invalid mem access"],
        "this pointer may be NULL, or is from before tp_move_head(), tp_trim() or a TP_COLD call: \
         get it again, and test it",
    ),
    (
        &[
            "infinite loop",
            "too large. Processed",
            "too complex",
            "back-edge",
        ],
        LOOP,
    ),
    (
        &["write into map forbidden"],
        "settings and constants cannot be written: keep what changes in a table or an array",
    ),
    (
        &["stack size", "invalid stack off", "invalid write to stack"],
        "BPF has 512 bytes of stack, for the engine and all calls: keep large things in TP_SCRATCH \
         or an array",
    ),
    (
        &[
            "access to map value",
            "unbounded",
            "min value",
            "max value",
            "variable-offset",
            "variable offset",
            "access to memory",
        ],
        INDEX,
    ),
    (
        &["read from stack", "!read_ok"],
        "a variable may be read before it is set: give it a first value",
    ),
    (
        &["misaligned"],
        "tp_add, tp_fetch_add and tp_cas need an aligned u32 or u64 in a table or an array",
    ),
    (
        &["pointer arithmetic", "on pointer", "pointer comparison"],
        "BPF can only add to a pointer: work with offsets, and make the pointer last",
    ),
];

/// The number of the instruction that a line of the log shows being run.
fn instruction(line: &str) -> Option<u32> {
    let (number, rest) = line.split_once(": ")?;
    rest.starts_with('(').then(|| number.parse().ok())?
}

/// `lines` are in the order of the program. A log that is `cut` ends before the refusal.
pub(super) fn explain(log: &str, cut: bool, lines: &[Line]) -> String {
    let is_complaint = |line: &&str| {
        let noise = [
            "processed ",
            "verification time",
            "stack depth",
            "cur state",
            "old state",
            ";",
            "from ",
        ];
        !line.is_empty()
            && !line.starts_with(|c: char| c.is_ascii_digit())
            && !noise.iter().any(|start| line.starts_with(start))
    };
    let last = log
        .lines()
        .rev()
        .take_while(|line| instruction(line).is_none());
    let mut said: Vec<_> = last.filter(is_complaint).collect();
    said.reverse();
    // Later kernels keep the end of a log that is too long, and earlier ones its beginning.
    if cut && !log.contains("\nprocessed ") {
        said = vec!["the program is too complex"];
    }
    let said = said.join("\n    ");
    let cause = CAUSES
        .iter()
        .find(|(signs, _)| signs.iter().any(|sign| said.contains(sign)));
    let cause = cause.map_or(
        "simplify this code, and check each pointer and index next to its use",
        |(_, cause)| cause,
    );
    let line_of = |insn| lines[..lines.partition_point(|it| it.first_insn <= insn)].last();
    // What was inlined from the headers has a relative path.
    let path = log.lines().rev().filter_map(instruction);
    let mut lines = path
        .filter_map(line_of)
        .filter(|line| line.file.starts_with('/') && line.number > 0);
    let place = lines.next().filter(|_| !said.contains("stack size"));
    let place = place.map_or(
        String::new(),
        |Line {
             file, number, text, ..
         }| { format!(" --> {file}:{number}\n{number:>4} | {}\n", text.trim()) },
    );
    format!("{place}the verifier says: {said}\nhelp: {cause}")
}
