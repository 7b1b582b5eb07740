/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What `default = "drop"` spares, so that the link and the host's addresses go on working: RFC 4890
 * 4.4. The firewall does not know those addresses. So whatever a router could forward is changed,
 * in a way that the host does not mind, into what none will.
 */
#pragma once

#include "firewall_wrapped.h"

/* RFC 2131 4.1 and 2, RFC 8415 7.2. */
#define FW_DHCP_SERVER 67
#define FW_DHCP_CLIENT 68
#define FW_DHCP_REPLY 2
#define FW_DHCPV6_CLIENT 546

/* No router has seen a packet that still has this hop limit. */
#define FW_FROM_NEIGHBOUR 255

/* RFC 1191 4. */
#define FW_ICMPV4_UNREACHABLE 3
#define FW_ICMPV4_MUST_FRAGMENT 4

enum fw_icmpv6_type {
	FW_TOO_BIG = 2,
	FW_MLD_QUERY = 130,
	FW_MLD_REPORT,
	FW_MLD_DONE,
	FW_ROUTER_SOLICITATION,
	FW_ROUTER_ADVERTISEMENT,
	FW_NEIGHBOUR_SOLICITATION,
	FW_NEIGHBOUR_ADVERTISEMENT,
	FW_REDIRECT,
	FW_INVERSE_SOLICITATION = 141,
	FW_INVERSE_ADVERTISEMENT,
	FW_MLD2_REPORT,
	FW_CERTIFICATE_SOLICITATION = 148,
	FW_CERTIFICATE_ADVERTISEMENT,
	FW_MULTICAST_ROUTER_ADVERTISEMENT = 151,
	FW_MULTICAST_ROUTER_SOLICITATION,
	FW_MULTICAST_ROUTER_TERMINATION,
};

tp_inline bool fw_is_link_local(const struct tp_addr *addr)
{
	return (addr->word[0] & 0xc0ff) == 0x80fe;
}

/* Neither Linux nor egress forwards what came in a broadcast frame. False if it has no such frame. */
tp_inline bool fw_keep_on_link(struct tp_ctx *ctx, enum fw_content content)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct tp_mac *dst = tp_data(ctx, 0, sizeof(*dst));

	if (flow->family == 4 ? flow->dst.word[0] == 0xffffffff
			      : fw_is_link_local(&flow->src) || fw_is_link_local(&flow->dst) ||
					(flow->dst.word[0] & 0x0fff) == 0x02ff)
		return true;
	if (!dst || content != FW_BARE_IP)
		return false;
	*dst = (struct tp_mac){ { 0xffff, 0xffff, 0xffff } };
	return true;
}

/* A function before this one has found the connection that the error is about. */
tp_inline bool fw_is_translated(const struct tp_headers *headers)
{
	return headers->flags & TP_REWRITTEN;
}

/* An error about a path's MTU must be for the sender of what it quotes. It is left no further hop. */
tp_inline bool fw_spares_ipv4(struct tp_ctx *ctx, enum fw_content content)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	const struct tp_icmp *icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	const struct tp_ipv4 *quoted = tp_data(ctx, headers->l4 + sizeof(*icmp), sizeof(*quoted));
	struct tp_ipv4 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

	if (!ip || headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		return false;
	/* RFC 3376 4. */
	if (flow->protocol == TP_IGMP)
		return ip->ttl == 1;
	if (flow->protocol == TP_UDP) {
		const u8 *operation = tp_data(ctx, headers->l4 + sizeof(struct tp_udp), 1);

		return content == FW_BARE_IP && flow->sport_be == tp_be16(FW_DHCP_SERVER) &&
		       flow->dport_be == tp_be16(FW_DHCP_CLIENT) && operation &&
		       *operation == FW_DHCP_REPLY && fw_keep_on_link(ctx, content);
	}
	if (flow->protocol != TP_ICMPV4 || !icmp || !quoted ||
	    icmp->type != FW_ICMPV4_UNREACHABLE || icmp->code != FW_ICMPV4_MUST_FRAGMENT ||
	    quoted->src_be != ip->dst_be)
		return false;
	if (fw_is_translated(headers))
		return true;
	ip->checksum = tp_checksum_adjust(ip->checksum, tp_sum_change(ip->ttl, 1));
	ip->ttl = 1;
	return true;
}

tp_inline bool fw_spares_ipv6(struct tp_ctx *ctx, enum fw_content content)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	const struct tp_ipv6 *quoted =
		tp_data(ctx, headers->l4 + sizeof(struct tp_icmp), sizeof(*quoted));
	struct tp_ipv6 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

	if (!ip)
		return false;
	/* A client asks from its link-local address: RFC 8415 13.1. Servers answer from any port. */
	if (flow->protocol == TP_UDP)
		return flow->dport_be == tp_be16(FW_DHCPV6_CLIENT) && fw_is_link_local(&flow->dst);
	/* RFC 6980 5. */
	if (flow->protocol != TP_ICMPV6 || headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		return false;
	switch (flow->icmp_type) {
	case FW_TOO_BIG:
		if (!quoted || quoted->src_be[0] != ip->dst_be[0] ||
		    quoted->src_be[1] != ip->dst_be[1])
			return false;
		if (!fw_is_translated(headers))
			ip->hop_limit = 1;
		return true;
	case FW_MLD_REPORT:
	case FW_MLD_DONE:
	case FW_MLD2_REPORT:
		/* From a host that has no address yet: RFC 3590 4. */
		if (!(flow->src.word[0] | flow->src.word[1]))
			return ip->hop_limit == 1;
		__attribute__((fallthrough));
	case FW_MLD_QUERY:
	case FW_MULTICAST_ROUTER_ADVERTISEMENT ... FW_MULTICAST_ROUTER_TERMINATION:
		return ip->hop_limit == 1 && fw_is_link_local(&flow->src);
	case FW_ROUTER_ADVERTISEMENT:
	case FW_REDIRECT:
		return ip->hop_limit == FW_FROM_NEIGHBOUR && fw_is_link_local(&flow->src);
	case FW_ROUTER_SOLICITATION:
	case FW_NEIGHBOUR_SOLICITATION:
	case FW_NEIGHBOUR_ADVERTISEMENT:
	case FW_INVERSE_SOLICITATION:
	case FW_INVERSE_ADVERTISEMENT:
	case FW_CERTIFICATE_SOLICITATION:
	case FW_CERTIFICATE_ADVERTISEMENT:
		return ip->hop_limit == FW_FROM_NEIGHBOUR && fw_keep_on_link(ctx, content);
	default:
		return false;
	}
}

tp_inline int fw_spares_body(struct tp_ctx *ctx, u64 content)
{
	/* What came through a tunnel is not from this link, whatever its hop limit. */
	if (content == FW_IP_IN_MPLS || tp_headers(ctx)->flags & TP_TUNNELLED)
		return false;
	return tp_flow(ctx)->family == 4 ? fw_spares_ipv4(ctx, content)
					 : fw_spares_ipv6(ctx, content);
}
TP_COLD(fw_spares, fw_spares_body);

/* A flood of anything else is spared the call. */
tp_inline bool fw_is_spared(struct tp_ctx *ctx, enum fw_content content)
{
	const struct tp_flow *flow = tp_flow(ctx);

	if (flow->protocol == TP_TCP ||
	    (flow->protocol == TP_UDP && flow->dport_be != tp_be16(FW_DHCP_CLIENT) &&
	     flow->dport_be != tp_be16(FW_DHCPV6_CLIENT)))
		return false;
	return fw_spares(ctx, content) == true;
}
