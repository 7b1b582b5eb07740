/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Protocol headers as they are on the wire. */
#pragma once

#include "types.h"

#define TP_ETH_IPV4 0x0800
#define TP_ETH_IPV6 0x86dd
#define TP_ETH_VLAN 0x8100
#define TP_ETH_QINQ 0x88a8
#define TP_ETH_MPLS 0x8847
#define TP_ETH_MPLS_MULTICAST 0x8848
#define TP_ETH_PPPOE_SESSION 0x8864

enum tp_protocol {
	TP_HOP_BY_HOP = 0,
	TP_ICMPV4 = 1,
	TP_IGMP = 2,
	TP_TCP = 6,
	TP_UDP = 17,
	TP_ROUTING = 43,
	TP_FRAGMENT = 44,
	TP_AH = 51,
	TP_ICMPV6 = 58,
	TP_DEST_OPTIONS = 60,
	TP_SCTP = 132,
};

struct tp_mac {
	u16 word[3];
} TP_WIRE;

tp_inline bool tp_mac_equal(const struct tp_mac *a, const struct tp_mac *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]));
}

struct tp_eth {
	struct tp_mac dst;
	struct tp_mac src;
	u16 type_be;
} TP_WIRE;

struct tp_vlan {
	u16 tag_be;
	u16 type_be;
} TP_WIRE;

#define TP_IPV4_DONT_FRAGMENT 0x4000
#define TP_IPV4_MORE_FRAGMENTS 0x2000
#define TP_IPV4_OFFSET 0x1fff

struct tp_ipv4 {
	u8 version_length;
	u8 tos;
	u16 length_be;
	u16 id_be;
	u16 fragment_be;
	u8 ttl;
	u8 protocol;
	u16 checksum;
	u32 src_be;
	u32 dst_be;
} TP_WIRE;

struct tp_ipv6 {
	u32 version_label_be;
	u16 payload_be;
	u8 next;
	u8 hop_limit;
	u64 src_be[2];
	u64 dst_be[2];
} TP_WIRE;

/* The first eight bytes of any extension header. The last two fields are a fragment header's. */
struct tp_ipv6_extension {
	u8 next;
	u8 length;
	u16 fragment_be;
	u32 id_be;
} TP_WIRE;

#define TP_TCP_FIN 0x01
#define TP_TCP_SYN 0x02
#define TP_TCP_RST 0x04
#define TP_TCP_PSH 0x08
#define TP_TCP_ACK 0x10

struct tp_tcp {
	u32 ports_be;
	u32 sequence_be;
	u32 acknowledged_be;
	u8 data_offset;
	u8 flags;
	u16 window_be;
	u16 checksum;
	u16 urgent_be;
} TP_WIRE;

struct tp_udp {
	u32 ports_be;
	u16 length_be;
	u16 checksum;
} TP_WIRE;

struct tp_icmp {
	u8 type;
	u8 code;
	u16 checksum;
	u32 value_be;
} TP_WIRE;

struct tp_u16 {
	u16 value;
} TP_WIRE;

struct tp_u32 {
	u32 value;
} TP_WIRE;

tp_inline u8 tp_icmp_protocol(u8 family)
{
	return family == 4 ? TP_ICMPV4 : TP_ICMPV6;
}

/* Whether this is an ICMP message that quotes the packet that caused it. */
tp_inline bool tp_is_icmp_error(const struct tp_flow *flow)
{
	u8 type = flow->icmp_type;

	if (!flow->known || flow->protocol != tp_icmp_protocol(flow->family))
		return false;
	/* RFC 792: unreachable, time exceeded, parameter problem. RFC 4443 2.1: all below 128. */
	return flow->family == 4 ? type == 3 || type == 11 || type == 12 : type < 128;
}

/* Echo, or IPv4's timestamp: RFC 792, RFC 4443 4.1. */
tp_inline bool tp_is_icmp_request(u8 family, u8 type)
{
	return family == 4 ? type == 8 || type == 13 : type == 128;
}

/* Such a request, or its reply. The first half of `value_be` is its identifier. */
tp_inline bool tp_is_icmp_query(u8 family, u8 type)
{
	return tp_is_icmp_request(family, type) ||
	       (family == 4 ? !type || type == 14 : type == 129);
}

/* Whether an address can name one host beyond a link: RFC 1812 5.3.7, RFC 4291 2.5. */
tp_inline bool tp_is_routable(const struct tp_addr *addr, u8 family)
{
	u8 first = addr->word[0];

	if (family == 4)
		return first && first != 127 && first < 224;
	return addr->word[0] && first != 0xff && (addr->word[0] & 0xc0ff) != 0x80fe;
}
