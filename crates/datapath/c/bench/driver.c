/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Gives the one frame of a test run another flow each time, and jumps to the program under test. */
#include <twinpath/platform/xdp.h>

#include "bench_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(ktime_get_ns, u64, void);

TP_ARRAY(cursor, struct bench_cursor);
TP_ARRAY(sequence, struct bench_fields);
TP_MAP(subject, BPF_MAP_TYPE_PROG_ARRAY, 4);

TP_SECTION("xdp") int driver(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	struct bench_cursor *at = cursor_at(&ctx, 0);
	const struct bench_fields *fields = at ? sequence_at(&ctx, at->next) : NULL;
	struct bench_fields *frame = tp_data(&ctx, BENCH_FIELDS_OFFSET, sizeof(*frame));

	if (!fields || !frame)
		return XDP_ABORTED;
	*frame = *fields;
	at->next = at->next + 1 < at->count ? at->next + 1 : 0;
	if (tp_unlikely(at->packets++ % BENCH_LAP == 0))
		at->lap_start_ns[at->packets / BENCH_LAP % BENCH_MAX_LAPS] = bpf_ktime_get_ns();
	TP_JUMP(md, subject);
	return XDP_ABORTED;
}

/* What this takes under the driver is subtracted from every figure. */
TP_SECTION("xdp") int empty(struct xdp_md *md)
{
	return XDP_DROP;
}
