/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The XDP program of a device beneath a bond or a VLAN.
 *
 * As in tap.c, the chain is reached by a tail call from a function, and so returns here. A frame
 * that it sends to a socket leaves with its tag, by which the worker picks the chain again.
 */
#include "../core/trunk.h"

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(tail_call, long, struct xdp_md *md, void *map, u32 index);

TP_MAP(tp_chains, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_ARRAY(tp_trunks, struct tp_trunk);

__attribute__((noinline, weak)) int tp_call_chain(struct xdp_md *md, u32 interface)
{
	bpf_tail_call(md, &tp_chains, interface);
	return XDP_ABORTED;
}

TP_SECTION("xdp") int tp_trunk(struct xdp_md *md)
{
	u32 port = tp_stage_data.port, number = port - tp_stage_data.ports;
	enum tp_verdict given = TP_NEXT, last;
	const struct tp_trunk *trunk;
	struct tp_arrival arrival;
	struct tp_ctx ctx;
	int action;

	if (!tp_enter(&ctx, md) || !(trunk = tp_trunks_at(&ctx, number)))
		return XDP_ABORTED;
	if (tp_trunk_enter(&ctx, trunk, number, &arrival) == TP_DROP)
		return XDP_DROP;
	if (!arrival.way)
		return XDP_PASS;
	ctx.packet->headers.flags = 0;
	action = tp_call_chain(md, (arrival.way & TP_WAY_INTERFACE) - 1);
	if (action == XDP_DROP || action == XDP_ABORTED)
		return action;
	tp_barrier();
	if (ctx.packet->out_ifindex)
		given = TP_REDIRECT;
	else if (ctx.packet->headers.flags & TP_BOUNCED)
		given = TP_BOUNCE;
	last = tp_trunk_leave(&ctx, &arrival, port, given);
	if (last == TP_DROP)
		return XDP_DROP;
	/* These two may need the redirect, which costs more: see tp_finish(). */
	if (last != given && !(tp_stage_data.flags & (TP_STAGE_VETH | TP_STAGE_HEADROOM)))
		return XDP_TX;
	return action;
}
