/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Gives the one frame of a test run another flow each time, and jumps to the program under test. */
#include <twinpath/platform/xdp.h>

#include "bench_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(ktime_get_ns, u64, void);

TP_ARRAY(cursor, struct bench_cursor);
TP_ARRAY(sequence, struct bench_fields);
TP_ARRAY(original, struct bench_original);
TP_ARRAY(subscribers, struct bench_subscriber);
TP_MAP(subject, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_ARRAY(second_cpu, u64);
TP_MAP(second_subject, BPF_MAP_TYPE_PROG_ARRAY, 4);

tp_inline int run_subject(struct xdp_md *md, struct bench_cursor *at)
{
	at->next = at->next + 1 < at->count ? at->next + 1 : 0;
	if (tp_unlikely(at->packets++ % BENCH_LAP == 0))
		at->lap_start_ns[at->packets / BENCH_LAP % BENCH_MAX_LAPS] = bpf_ktime_get_ns();
	TP_JUMP(md, subject);
	return XDP_ABORTED;
}

TP_SECTION("xdp") int driver(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	struct bench_cursor *at = cursor_at(&ctx, 0);
	const struct bench_fields *fields = at ? sequence_at(&ctx, at->next) : NULL;
	struct bench_fields *frame = tp_data(&ctx, BENCH_FIELDS_OFFSET, sizeof(*frame));

	if (!fields || !frame)
		return XDP_ABORTED;
	*frame = *fields;
	return run_subject(md, at);
}

/*
 * Undoes what the subject did to the last packet. No step depends on what that was: the helper is
 * called even to move the head by nothing, so the empty subject pays as much as any other.
 */
TP_SECTION("xdp") int restoring_driver(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	struct bench_cursor *at = cursor_at(&ctx, 0);
	const struct bench_subscriber *next = at ? subscribers_at(&ctx, at->next) : NULL;
	const struct bench_original *frame = original_at(&ctx, 0);
	struct bench_fields *fields;
	u64 *head;

	if (!next || !frame || !tp_move_head(&ctx, tp_length(&ctx) - frame->length))
		return XDP_ABORTED;
	head = tp_data(&ctx, 0, sizeof(frame->head));
	fields = tp_data(&ctx, frame->fields_offset, sizeof(*fields));
	if (!head || !fields)
		return XDP_ABORTED;
	__builtin_memcpy(head, frame->head, sizeof(frame->head));
	*(u32 *)((u8 *)head + BENCH_TEID_OFFSET) = next->teid_be;
	*(u32 *)((u8 *)head + BENCH_SEQUENCE_OFFSET) = next->sequence_be;
	*fields = next->fields;
	return run_subject(md, at);
}

/* Gives each of two CPUs a driver of its own. */
TP_SECTION("xdp") int pair(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	const u64 *second = second_cpu_at(&ctx, 0);

	if (second && *second == bpf_get_smp_processor_id())
		TP_JUMP(md, second_subject);
	else
		TP_JUMP(md, subject);
	return XDP_ABORTED;
}

/* What this takes under the driver is subtracted from every figure. */
TP_SECTION("xdp") int empty(struct xdp_md *md)
{
	return XDP_DROP;
}
