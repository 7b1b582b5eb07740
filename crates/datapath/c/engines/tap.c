/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Stands before a chain's head while packets are captured.
 *
 * A tail call from a function returns to that function's caller, so this sees the chain's result,
 * and no program of the chain knows of it.
 */
#include <twinpath/platform/xdp.h>

#include "../core/tap_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(ktime_get_ns, u64, void);
TP_HELPER(ringbuf_output, long, void *map, void *data, u64 size, u64 flags);
TP_HELPER(xdp_load_bytes, long, struct xdp_md *md, u32 offset, void *to, u32 length);

TP_MAP(tp_chain, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_MAP(tp_tapped, BPF_MAP_TYPE_RINGBUF, 4);
TP_ARRAY(tp_tap_lanes, struct tp_tap_lane);

__attribute__((noinline, weak)) int tp_call_chain(struct xdp_md *md)
{
	TP_JUMP(md, tp_chain);
	return XDP_ABORTED;
}

TP_SECTION("xdp") int tp_tap(struct xdp_md *md)
{
	u64 port = tp_stage_data.port, kept, dropped, passed, forwarded, delivered;
	const volatile struct tp_totals *totals;
	struct tp_tap_lane *lane;
	struct tp_ctx ctx;
	int action;

	if (!tp_enter(&ctx, md))
		return XDP_ABORTED;
	lane = tp_tap_lanes_at(&ctx, bpf_get_smp_processor_id());
	if (!lane)
		return XDP_ABORTED;
	lane->head.time_ns = bpf_ktime_get_ns();
	lane->head.length = tp_length(&ctx);
	lane->head.port = port;
	/* From 1 to TP_TAP_BYTES, in a form whose bounds the verifier of Linux 6.1 can see. */
	kept = (lane->head.length < TP_TAP_BYTES ? lane->head.length : TP_TAP_BYTES) - 1;
	tp_opaque(kept);
	kept = kept % TP_TAP_BYTES + 1;
	bpf_xdp_load_bytes(md, 0, lane->bytes, kept);

	totals = &ctx.lane->totals[port % TP_MAX_PORTS];
	dropped = totals->dropped;
	passed = totals->passed;
	forwarded = totals->forwarded;
	delivered = totals->delivered;
	action = tp_call_chain(md);
	if (totals->dropped != dropped)
		lane->head.fate = TP_FATE_DROPPED;
	else if (totals->passed != passed)
		lane->head.fate = TP_FATE_PASSED;
	else if (totals->delivered != delivered)
		lane->head.fate = TP_FATE_DELIVERED;
	else if (totals->forwarded != forwarded)
		lane->head.fate = TP_FATE_FORWARDED;
	else
		return action; /* a worker gives, or gave, the verdict */

	if (bpf_ringbuf_output(&tp_tapped, &lane->head, sizeof(lane->head) + kept,
			       BPF_RB_NO_WAKEUP))
		lane->lost++;
	return action;
}
