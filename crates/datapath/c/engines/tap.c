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
TP_ARRAY(tp_tap_slots, struct tp_tap_cpu_slot);

__attribute__((noinline, weak)) int tp_call_chain(struct xdp_md *md)
{
	TP_JUMP(md, tp_chain);
	return XDP_ABORTED;
}

TP_SECTION("xdp") int tp_tap(struct xdp_md *md)
{
	u64 port = tp_stage_data.port, kept, dropped, passed, forwarded, delivered;
	const volatile struct tp_totals *totals;
	struct tp_tap_cpu_slot *cpu_slot;
	struct tp_ctx ctx;
	int action;

	if (!tp_enter(&ctx, md))
		return XDP_ABORTED;
	cpu_slot = tp_tap_slots_at(&ctx, bpf_get_smp_processor_id());
	if (!cpu_slot)
		return XDP_ABORTED;
	cpu_slot->head.time_ns = bpf_ktime_get_ns();
	cpu_slot->head.length = tp_length(&ctx);
	cpu_slot->head.port = port;
	/* From 1 to TP_TAP_BYTES, in a form whose bounds the verifier of Linux 6.1 can see. */
	kept = (cpu_slot->head.length < TP_TAP_BYTES ? cpu_slot->head.length : TP_TAP_BYTES) - 1;
	tp_opaque(kept);
	kept = kept % TP_TAP_BYTES + 1;
	bpf_xdp_load_bytes(md, 0, cpu_slot->bytes, kept);

	totals = &ctx.cpu_slot->totals[port % TP_MAX_PORTS];
	dropped = totals->dropped;
	passed = totals->passed;
	forwarded = totals->forwarded;
	delivered = totals->delivered;
	action = tp_call_chain(md);
	if (totals->dropped != dropped)
		cpu_slot->head.fate = TP_FATE_DROPPED;
	else if (totals->passed != passed)
		cpu_slot->head.fate = TP_FATE_PASSED;
	else if (totals->delivered != delivered)
		cpu_slot->head.fate = TP_FATE_DELIVERED;
	else if (totals->forwarded != forwarded)
		cpu_slot->head.fate = TP_FATE_FORWARDED;
	else
		return action; /* a worker gives, or gave, the verdict */

	if (bpf_ringbuf_output(&tp_tapped, &cpu_slot->head, sizeof(cpu_slot->head) + kept,
			       BPF_RB_NO_WAKEUP))
		cpu_slot->lost++;
	return action;
}
