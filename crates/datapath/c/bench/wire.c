/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The traffic generator's sink, and the least that an XDP program can do with a packet. */
#include <twinpath/platform/xdp.h>

#include "wire_layout.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(ktime_get_ns, u64, void);

TP_ARRAY(control, struct sink_control);
TP_ARRAY(cpu_slots, struct sink_cpu_slot);
TP_ARRAY(latest, u64);
TP_ARRAY(delays, u64);

tp_inline void follow_order(struct tp_ctx *ctx, const struct sink_stamp *stamp,
			    struct sink_cpu_slot *cpu_slot)
{
	u64 *seen = latest_at(ctx, stamp->flow);

	if (!seen)
		return;
	/* Sequence numbers wrap. */
	if (*seen && (int)(stamp->sequence - (u32)*seen) < 0)
		cpu_slot->reordered++;
	else
		*seen = stamp->sequence;
}

TP_SECTION("xdp") int sink(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	struct sink_control *shared = control_at(&ctx, 0);
	struct sink_cpu_slot *cpu_slot =
		cpu_slots_at(&ctx, bpf_get_smp_processor_id() % SINK_CPU_SLOTS);
	const struct sink_stamp *stamp;

	if (!shared || !cpu_slot)
		return XDP_ABORTED;
	stamp = tp_data(&ctx, tp_length(&ctx) - sizeof(*stamp), sizeof(*stamp));
	if (!stamp || stamp->magic != STAMP_MAGIC) {
		cpu_slot->unstamped++;
		return shared->takes_all ? XDP_DROP : XDP_PASS;
	}
	if (stamp->trial != shared->trial)
		return XDP_DROP;
	if (stamp->flags & STAMP_STRAY) {
		cpu_slot->strays++;
		return XDP_DROP;
	}
	cpu_slot->received++;
	follow_order(&ctx, stamp, cpu_slot);
	if (stamp->flags & STAMP_TIMED) {
		u64 *delay = delays_at(&ctx, tp_fetch_add(&shared->delay_count, 1) % SINK_DELAYS);

		if (delay)
			*delay = (u32)(bpf_ktime_get_ns() - stamp->sent_ns);
	}
	return XDP_DROP;
}

TP_SECTION("xdp") int bare_drop(struct xdp_md *md)
{
	return XDP_DROP;
}

TP_SECTION("xdp") int bare_swap(struct xdp_md *md)
{
	struct tp_ctx ctx = { .md = md };
	u16 *macs = tp_data(&ctx, 0, 12);

	if (!macs)
		return XDP_DROP;
	for (int i = 0; i < 3; i++) {
		u16 dst = macs[i];

		macs[i] = macs[i + 3];
		macs[i + 3] = dst;
	}
	return XDP_TX;
}
