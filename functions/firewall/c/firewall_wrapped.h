/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Finds the IP packet inside PPPoE or MPLS. Only the firewall looks there: to the parser, and so to
 * every other function and to egress, such a frame is not IP.
 */
#pragma once

#include "core/ingress.h"

/* Twice what most routers can push. */
#define FW_MAX_LABELS 16
#define FW_BOTTOM_OF_STACK 0x100

/* RFC 2516 4. */
#define FW_PPPOE_HEADER 6

/* RFC 1332, RFC 5072, RFC 3032 4.3. From 0x8000 on they carry no traffic: RFC 1661 2. */
#define FW_PPP_IPV4 0x0021
#define FW_PPP_IPV6 0x0057
#define FW_PPP_MPLS 0x0281
#define FW_PPP_MPLS_MULTICAST 0x0283
#define FW_PPP_FIRST_CONTROL 0x8000

/* What a frame carries. The headers describe the first three. */
enum fw_content {
	FW_BARE_IP,
	FW_IP_IN_PPP,
	FW_IP_IN_MPLS,
	FW_NO_TRAFFIC, /* ARP, PPPoE discovery, PPP's control protocols, and all other types */
	FW_UNREADABLE, /* compressed or multilink PPP, a pseudowire, broken IP */
	FW_HIDES_PORTS, /* IP, with a fault that would get it past a rule that names a port */
};

/* These two move `l3` past their header. This gives the Ethernet type of what follows, or zero. */
tp_inline u16 fw_skip_ppp(struct tp_ctx *ctx, bool *is_control)
{
	struct tp_headers *headers = tp_headers(ctx);
	const u8 *field = tp_data(ctx, headers->l3 + FW_PPPOE_HEADER, 2);
	u32 protocol;

	if (!field)
		return 0;
	/* Linux takes a compressed field whether that was agreed or not: RFC 1661 6.5. */
	protocol = field[0] & 1 ? field[0] : field[0] << 8 | field[1];
	headers->l3 += FW_PPPOE_HEADER + (field[0] & 1 ? 1 : 2);
	*is_control = protocol >= FW_PPP_FIRST_CONTROL;
	if (protocol == FW_PPP_MPLS || protocol == FW_PPP_MPLS_MULTICAST)
		return TP_ETH_MPLS;
	return protocol == FW_PPP_IPV4 ? TP_ETH_IPV4 : protocol == FW_PPP_IPV6 ? TP_ETH_IPV6 : 0;
}

/* Nothing names what a label stack carries. Linux too goes by the IP version: RFC 4928 2. */
tp_inline u16 fw_skip_labels(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);

#pragma nounroll
	for (u32 i = 0; i < FW_MAX_LABELS; i++) {
		const u8 *label = tp_data(ctx, headers->l3, sizeof(u32) + 1);

		if (!label)
			break;
		headers->l3 += sizeof(u32);
		if (label[2] << 8 & FW_BOTTOM_OF_STACK)
			return label[4] >> 4 == 4   ? TP_ETH_IPV4
			       : label[4] >> 4 == 6 ? TP_ETH_IPV6
						    : 0;
		tp_barrier();
	}
	return 0;
}

/* Of a frame that the parser has not found to be IP. */
tp_inline u16 fw_link_type(struct tp_ctx *ctx)
{
	const struct tp_u16 *type =
		tp_data(ctx, tp_headers(ctx)->l3 - sizeof(*type), sizeof(*type));

	return type ? tp_be16(type->value) : 0;
}

/* Has the headers describe what is inside, until the caller gives them to fw_rewrap(). */
tp_inline enum fw_content fw_unwrap(struct tp_ctx *ctx)
{
	u16 type = fw_link_type(ctx);
	enum fw_content content = FW_IP_IN_PPP;
	bool is_control = false;
	u64 family;
	int fault;

	if (type == TP_ETH_PPPOE_SESSION)
		type = fw_skip_ppp(ctx, &is_control);
	else if (type != TP_ETH_MPLS && type != TP_ETH_MPLS_MULTICAST)
		return FW_NO_TRAFFIC;
	if (is_control)
		return FW_NO_TRAFFIC;
	tp_barrier();
	if (type == TP_ETH_MPLS || type == TP_ETH_MPLS_MULTICAST) {
		content = FW_IP_IN_MPLS;
		type = fw_skip_labels(ctx);
	}
	if (!type)
		return FW_UNREADABLE;
	family = type == TP_ETH_IPV4 ? 4 : 6;
	fault = tp_parse_frame(ctx, tp_headers(ctx)->end | family << TP_PARSE_FAMILY_SHIFT);
	if (!fault)
		return tp_flow(ctx)->family ? content : FW_UNREADABLE;
	/* With no checksum to tell them apart, a pseudowire's frame may pass for such IPv6. */
	if (content == FW_IP_IN_MPLS && family == 6)
		return FW_UNREADABLE;
	return fault == TP_BAD_EXTENSIONS || fault == TP_BAD_FRAGMENT || fault == TP_BAD_TRANSPORT
		       ? FW_HIDES_PORTS
		       : FW_UNREADABLE;
}

/* What fw_unwrap() overwrites, in one word for want of stack. */
tp_inline u64 fw_outer_of(const struct tp_headers *headers)
{
	u64 outer = (u64)headers->flags << 32 | headers->end << 8 | headers->l3;

	tp_opaque(outer);
	return outer;
}

tp_inline void fw_rewrap(struct tp_headers *headers, u64 outer)
{
	headers->flow.word = 0;
	headers->l3 = (u8)outer;
	headers->end = (u32)outer >> 8;
	headers->flags = outer >> 32;
}
