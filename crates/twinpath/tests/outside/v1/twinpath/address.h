/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Addresses of either IP version, as settings and tables hold them and commands show them. */
#pragma once

#include "types.h"

/* In network byte order. An IPv4 address is ::ffff:a.b.c.d, so no two addresses are alike. */
struct tp_ip {
	u64 word[2];
};

struct tp_prefix {
	struct tp_ip address;
	struct tp_ip mask;
};

#define TP_IPV4_MAPPED 0xffff0000u

tp_inline struct tp_ip tp_ip_of(const struct tp_addr *addr, u8 family)
{
	if (family == 4)
		return (struct tp_ip){ { 0, addr->word[0] << 32 | TP_IPV4_MAPPED } };
	return (struct tp_ip){ { addr->word[0], addr->word[1] } };
}

tp_inline u8 tp_ip_family(const struct tp_ip *ip)
{
	return !ip->word[0] && (u32)ip->word[1] == TP_IPV4_MAPPED ? 4 : 6;
}

/* As a flow holds it. */
tp_inline struct tp_addr tp_ip_addr(const struct tp_ip *ip)
{
	if (tp_ip_family(ip) == 4)
		return (struct tp_addr){ { ip->word[1] >> 32, 0 } };
	return (struct tp_addr){ { ip->word[0], ip->word[1] } };
}

tp_inline bool tp_prefix_holds(const struct tp_prefix *prefix, const struct tp_ip *ip)
{
	return !(((ip->word[0] ^ prefix->address.word[0]) & prefix->mask.word[0]) |
		 ((ip->word[1] ^ prefix->address.word[1]) & prefix->mask.word[1]));
}
