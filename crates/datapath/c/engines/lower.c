/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The XDP program of a device beneath a bond or a VLAN.
 *
 * As in tap.c, the chain is reached by a tail call from a function, and so returns here. A frame
 * that it sends to a socket leaves with its tag, by which the worker picks the chain again.
 *
 * A tag that the NIC has stripped is hidden from XDP, and Linux would give that frame to its VLAN
 * device, past the chain. So XDP notes which tag it saw, and tp_hidden_tags compares that at TC.
 */
#include "../core/lower.h"

#include <linux/pkt_cls.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_HELPER(tail_call, long, struct xdp_md *md, void *map, u32 index);

TP_MAP(tp_chains, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_ARRAY(tp_lowers, struct tp_lower);
/* By lower device, the frames that tp_hidden_tags has dropped. */
TP_ARRAY(tp_hidden, u64);

TP_HELPER(xdp_adjust_meta, long, struct xdp_md *md, int delta);

#define TP_NOTE_MARK 0x74776e74

/* In a frame's metadata. */
struct tp_tag_note {
	u32 mark;
	u32 tag; /* the four bytes after the addresses */
};

/* A kernel or a driver that keeps no metadata leaves no note. */
tp_inline int tp_pass_to_linux(struct tp_ctx *ctx, const struct tp_lower *lower)
{
	const struct tp_tagged *frame;
	struct tp_tag_note *note;

	if (!(tp_stage_data.flags & TP_STAGE_METADATA))
		return XDP_PASS;
	if (!lower->guard || bpf_xdp_adjust_meta(ctx->md, -(int)sizeof(*note)))
		return XDP_PASS;
	asm volatile("%0 = *(u32 *)(%1 + %2)"
		     : "=r"(note)
		     : "r"(ctx->md), "i"(offsetof(struct xdp_md, data_meta))
		     : "memory");
	frame = tp_data(ctx, 0, sizeof(*frame));
	if ((u8 *)(note + 1) <= tp_frame_start(ctx))
		*note = (struct tp_tag_note){ TP_NOTE_MARK, frame ? frame->tag : 0 };
	return XDP_PASS;
}

/* By now Linux has the outer tag beside the frame, whoever took it out. */
TP_SECTION("tc") int tp_hidden_tags(struct __sk_buff *skb)
{
	u32 number = tp_stage_data.port - tp_stage_data.ports, id = skb->vlan_tci;
	const struct tp_tag_note *note = (void *)(long)skb->data_meta;
	const struct tp_lower *lower;
	u64 *count;
	u32 way;

	if (!skb->vlan_present || (void *)(note + 1) > (void *)(long)skb->data ||
	    note->mark != TP_NOTE_MARK)
		return TC_ACT_UNSPEC;
	tp_opaque(id);
	id %= TP_VLAN_IDS;
	if ((u16)note->tag == skb->vlan_proto && tp_be16(note->tag >> 16) % TP_VLAN_IDS == id)
		return TC_ACT_UNSPEC;
	lower = tp_lowers_at(NULL, number);
	count = tp_hidden_at(NULL, number);
	if (!lower || !count)
		return TC_ACT_SHOT;
	way = skb->vlan_proto == tp_be16(TP_ETH_VLAN) ? tp_load(&lower->tagged[0][id])
						      : tp_load(&lower->tagged[1][id]);
	if (!(way & TP_WAY_POP))
		return TC_ACT_UNSPEC;
	tp_add(count, 1);
	return TC_ACT_SHOT;
}

__attribute__((noinline, weak)) int tp_call_chain(struct xdp_md *md, u32 interface)
{
	bpf_tail_call(md, &tp_chains, interface);
	return XDP_ABORTED;
}

TP_SECTION("xdp") int tp_lower_head(struct xdp_md *md)
{
	u32 port = tp_stage_data.port, number = port - tp_stage_data.ports;
	enum tp_verdict given = TP_NEXT, last;
	const struct tp_lower *lower;
	struct tp_arrival arrival;
	struct tp_ctx ctx;
	int action;

	if (!tp_enter(&ctx, md) || !(lower = tp_lowers_at(&ctx, number)))
		return XDP_ABORTED;
	if (tp_lower_enter(&ctx, lower, number, &arrival) == TP_DROP)
		return XDP_DROP;
	if (!arrival.way)
		return tp_pass_to_linux(&ctx, lower);
	ctx.packet->headers.flags = 0;
	action = tp_call_chain(md, (arrival.way & TP_WAY_INTERFACE) - 1);
	if (action == XDP_DROP || action == XDP_ABORTED)
		return action;
	tp_barrier();
	if (ctx.packet->out_ifindex)
		given = TP_REDIRECT;
	else if (ctx.packet->headers.flags & TP_BOUNCED)
		given = TP_BOUNCE;
	last = tp_lower_leave(&ctx, &arrival, port, given);
	if (last == TP_DROP)
		return XDP_DROP;
	/* These two may need the redirect, which costs more: see tp_finish(). */
	if (last != given && !(tp_stage_data.flags & (TP_STAGE_VETH | TP_STAGE_HEADROOM)))
		return XDP_TX;
	return action == XDP_PASS ? tp_pass_to_linux(&ctx, lower) : action;
}
