/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What a lower device does around a chain. It picks the interface by the frame's tag and takes the
 * tag off, so that the chain sees what the VLAN device would. Whatever egress has not sent
 * elsewhere gets the tag back.
 *
 * Until egress sends the packet, its `out_ifindex` is zero, and its `out_port` holds the lower
 * device's number and TP_WAY_STANDBY.
 */
#pragma once

#include "account.h"
#include "lower_layout.h"

struct tp_tagged {
	u32 addresses[3];
	u32 tag;
	u16 type_be;
} TP_WIRE;

tp_inline bool tp_push_tag(struct tp_ctx *ctx, u32 tag)
{
	struct tp_tagged *frame;

	if (!tp_move_head(ctx, -(int)sizeof(tag)))
		return false;
	frame = tp_data(ctx, 0, sizeof(*frame));
	if (!frame)
		return false;
	frame->addresses[0] = frame->addresses[1];
	frame->addresses[1] = frame->addresses[2];
	frame->addresses[2] = frame->tag;
	frame->tag = tag;
	return true;
}

tp_inline bool tp_pop_tag(struct tp_ctx *ctx, struct tp_tagged *frame)
{
	frame->tag = frame->addresses[2];
	frame->addresses[2] = frame->addresses[1];
	frame->addresses[1] = frame->addresses[0];
	return tp_move_head(ctx, sizeof(frame->tag));
}

tp_inline bool tp_is_tag(u16 type_be)
{
	return type_be == tp_be16(TP_ETH_VLAN) || type_be == tp_be16(TP_ETH_QINQ);
}

/* LACP, LLDP, 802.1X and spanning tree go to 01:80:c2:00:00:0X. Linux would take IP there too. */
tp_inline bool tp_is_link_control(const struct tp_eth *eth)
{
	return eth->dst.word[0] == tp_be16(0x0180) && eth->dst.word[1] == tp_be16(0xc200) &&
	       !(eth->dst.word[2] & tp_be16(0xfff0)) && eth->type_be != tp_be16(TP_ETH_IPV4) &&
	       eth->type_be != tp_be16(TP_ETH_IPV6);
}

/* TP_DROP, or TP_NEXT with the frame ready for the way in `arrival`. */
tp_inline enum tp_verdict tp_lower_enter(struct tp_ctx *ctx, const struct tp_lower *lower,
					 u32 number, struct tp_arrival *arrival)
{
	const struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth));
	struct tp_tagged *frame = tp_data(ctx, 0, sizeof(*frame));
	u32 way, id;

	*arrival = (struct tp_arrival){};
	if (!eth)
		return TP_NEXT;
	if (!frame || !tp_is_tag(eth->type_be)) {
		way = tp_unlikely(tp_is_link_control(eth)) ? 0 : tp_load(&lower->untagged);
	} else {
		id = tp_be16(frame->tag >> 16);
		tp_opaque(id);
		id %= TP_VLAN_IDS;
		/* Linux skips tags of VLAN 0, and would take the frame past the next one's chain. */
		if (tp_unlikely(!id) && tp_is_tag(frame->type_be) && (way = lower->guard)) {
			struct tp_totals *totals = &ctx->cpu_slot->totals[(way - 1) % TP_MAX_PORTS];

			tp_account_fault(totals, TP_BAD_VLANS);
			totals->dropped++;
			return TP_DROP;
		}
		way = eth->type_be == tp_be16(TP_ETH_VLAN) ? tp_load(&lower->tagged[0][id])
							   : tp_load(&lower->tagged[1][id]);
		if (way & TP_WAY_POP) {
			arrival->tag = frame->tag;
			if (!tp_pop_tag(ctx, frame))
				return TP_DROP;
		}
	}
	arrival->way = way;
	ctx->packet->out_port = number | (way & TP_WAY_STANDBY);
	ctx->packet->out_ifindex = 0;
	return TP_NEXT;
}

/* The last word on a frame that the chain gave `verdict`. `port` is the lower device's. */
tp_inline enum tp_verdict tp_lower_leave(struct tp_ctx *ctx, const struct tp_arrival *arrival,
					 u32 port, enum tp_verdict verdict)
{
	if (verdict == TP_REDIRECT)
		return ctx->packet->out_port == port ? TP_BOUNCE : TP_REDIRECT;
	if (verdict != TP_NEXT && (verdict != TP_BOUNCE || arrival->way & TP_WAY_STANDBY))
		return TP_DROP;
	return !arrival->tag || tp_push_tag(ctx, arrival->tag) ? verdict : TP_DROP;
}
