/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Routing while no process keeps the mirror up to date. The process holds a lease, and once that
 * has ended, the kernel engine asks Linux about each packet.
 */
#pragma once

#include <twinpath/function.h>
#include <twinpath/hash.h>

#include "egress_layout.h"
#include "fib_layout.h"

enum fib_answer {
	FIB_SILENT, /* go by the mirror */
	FIB_NOT_FORWARDED, /* it is for this host, or has no route */
	FIB_SPECIAL, /* a blackhole, a tunnel or the like */
	FIB_UNRESOLVED, /* there is a hop */
	FIB_RESOLVED, /* and a MAC address */
};

TP_ARRAY(mirror_lease, struct fib_lease);

#ifdef __bpf__

#define FIB_INET 2
#define FIB_INET6 10
/* A turn takes 2.1 s. */
#define FIB_TURN_SHIFT 31

struct fib_query {
	struct bpf_fib_lookup raw;
};

TP_HELPER(fib_lookup, long, struct xdp_md *md, struct bpf_fib_lookup *query, int size, u32 flags);

/* It reads the clock once a timer tick, and else compares two words. */
tp_inline bool mirror_is_stale(struct tp_ctx *ctx)
{
	struct fib_lease *lease = mirror_lease_at(ctx, 0);
	u64 jiffy = bpf_jiffies64();

	if (!lease || tp_likely(tp_load(&lease->held_jiffy) == jiffy))
		return false;
	if (bpf_ktime_get_coarse_ns() >= tp_load(&lease->end_ns))
		return true;
	tp_store(&lease->held_jiffy, jiffy);
	return false;
}

tp_inline u16 fib_port_of(struct tp_ctx *ctx, const struct fib_lease *lease, u32 ifindex)
{
	for (u32 port = 0; port < TP_MAX_PORTS && port < tp_stage(ctx)->ports; port++)
		if (lease->ifindex[port] == ifindex)
			return port;
	return EGRESS_NO_PORT;
}

/* `mirrored` is whether the mirror has a hop. The ports stay out, so that fragments stay together. */
tp_inline enum fib_answer fib_ask(struct tp_ctx *ctx, struct fib_query *query,
				  const struct tp_addr *towards, bool mirrored,
				  struct egress_hop *hop, struct tp_mac *mac)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct fib_lease *lease = mirror_lease_at(ctx, 0);
	struct bpf_fib_lookup *raw = &query->raw;
	long result;

	if (!lease || (lease->scope == FIB_MIRRORED && !mirrored))
		return FIB_SILENT;
	*query = (struct fib_query){};
	raw->family = headers->flow.family == 4 ? FIB_INET : FIB_INET6;
	raw->tot_len = headers->end - headers->l3;
	raw->ifindex = lease->ifindex[ctx->packet->port % TP_MAX_PORTS];
	__builtin_memcpy(raw->ipv6_src, &headers->flow.src, sizeof(raw->ipv6_src));
	__builtin_memcpy(raw->ipv6_dst, towards, sizeof(raw->ipv6_dst));
	result = bpf_fib_lookup(ctx->md, raw, sizeof(*raw),
				lease->scope == FIB_ALL_TABLES ? 0 : BPF_FIB_LOOKUP_DIRECT);
	if (result < 0 || result == BPF_FIB_LKUP_RET_FWD_DISABLED)
		return FIB_SILENT;
	if (result == BPF_FIB_LKUP_RET_NOT_FWDED)
		return FIB_NOT_FORWARDED;
	*hop = (struct egress_hop){ .ifindex = raw->ifindex, .mtu = -1, .port = EGRESS_NO_PORT };
	if (result == BPF_FIB_LKUP_RET_FRAG_NEEDED) {
		hop->mtu = raw->mtu_result;
		return FIB_UNRESOLVED;
	}
	if (result != BPF_FIB_LKUP_RET_SUCCESS && result != BPF_FIB_LKUP_RET_NO_NEIGH)
		return FIB_SPECIAL;
	hop->port = fib_port_of(ctx, lease, raw->ifindex);
	__builtin_memcpy(hop->mac, raw->smac, sizeof(hop->mac));
	*mac = *(const struct tp_mac *)raw->dmac;
	return result == BPF_FIB_LKUP_RET_SUCCESS ? FIB_RESOLVED : FIB_UNRESOLVED;
}

/* Whether the lease ended more than a turn ago, which is longer than most restarts take. */
tp_inline bool fib_is_abandoned(struct tp_ctx *ctx)
{
	struct fib_lease *lease = mirror_lease_at(ctx, 0);

	return lease &&
	       bpf_ktime_get_coarse_ns() - (1ull << FIB_TURN_SHIFT) >= tp_load(&lease->end_ns);
}

/*
 * Whether Linux should forward this packet. A lookup takes a stale neighbour as it is, and Linux
 * confirms only those that it sends to, so each gets one packet a turn from it. A restart that
 * takes less than a turn sees none of that.
 */
tp_inline bool fib_is_linuxs_turn(struct tp_ctx *ctx, const struct fib_query *query)
{
	const u32 *neighbour = query->raw.ipv6_dst;
	struct fib_lease *lease = mirror_lease_at(ctx, 0);
	u64 now = bpf_ktime_get_coarse_ns(), hash, slot;
	u32 turn = now >> FIB_TURN_SHIFT;

	if (!lease || !fib_is_abandoned(ctx))
		return false;
	/* With the turn in it, a quiet neighbour does not share a busy one's slot for long. */
	hash = (u64)turn << 32 | query->raw.ifindex;
	for (u32 word = 0; word < 4; word++)
		hash = (hash ^ hash >> 32 ^ neighbour[word]) * 0x9e3779b97f4a7c15;
	slot = hash >> 48;
	tp_opaque(slot);
	slot %= FIB_TURNS;
	if (lease->turn[slot] == turn)
		return false;
	lease->turn[slot] = turn;
	return true;
}

#else /* A worker does not outlive the process. */

struct fib_query {
	u64 unused;
};

#define mirror_is_stale(ctx) false
#define fib_ask(ctx, query, towards, mirrored, hop, mac) ((void)(query), FIB_SILENT)
#define fib_is_linuxs_turn(ctx, query) false
#define fib_is_abandoned(ctx) false

#endif
