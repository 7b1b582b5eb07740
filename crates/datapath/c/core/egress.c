/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What happens to a packet after the last function: it leaves by Linux's routes, or goes to Linux. */
#include <twinpath/ip_in_ip.h>
#include <twinpath/table.h>
#include <twinpath/trie.h>

#include "fib.h"
#include "icmp.h"
#include "trunk.h"

#define TP_IS_EGRESS

enum {
	TTL_EXPIRED,
	TOO_BIG,
	ERRORS_SENT,
	SLOW_NO_ROUTE,
	SLOW_NO_PORT,
	SLOW_NO_NEIGHBOUR,
	SLOW_FRAGMENT,
	SLOW_ERROR,
	FOR_HOST,
	NO_GATEWAY,
	SLOW_MERGED,
	SLOW_STANDBY,
	LOOKUPS,
	SLOW_CONFIRM,
};

TP_COUNTERS(
	[TTL_EXPIRED] = TP_DROPS("ttl_expired"), [TOO_BIG] = TP_DROPS("too_big"),
	[ERRORS_SENT] = TP_COUNTS("icmp_errors_sent"), [SLOW_NO_ROUTE] = TP_COUNTS("slow_no_route"),
	[SLOW_NO_PORT] = TP_COUNTS("slow_no_port"),
	[SLOW_NO_NEIGHBOUR] = TP_COUNTS("slow_no_neighbour"),
	[SLOW_FRAGMENT] = TP_COUNTS("slow_to_fragment"),
	[SLOW_ERROR] = TP_COUNTS("slow_icmp_error"), [FOR_HOST] = TP_DROPS("subscriber_to_host"),
	[NO_GATEWAY] = TP_DROPS("not_sent_to_gateway"), [SLOW_MERGED] = TP_COUNTS("slow_merged"),
	[SLOW_STANDBY] = TP_COUNTS("slow_inactive_member"), [LOOKUPS] = TP_COUNTS("fib_lookups"),
	[SLOW_CONFIRM] = TP_COUNTS("slow_to_confirm"));

struct scratch {
	struct tp_flow key;
	struct tp_place place;
	struct tp_hit neighbour;
	struct fib_query query;
	struct egress_hop asked;
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct egress_settings);
TP_ARRAY(routes, struct tp_trie_slot);
TP_ARRAY(hops, struct egress_hop);
TP_ARRAY(ports, struct egress_port);
TP_ARRAY(exits, struct tp_exit);
/* From an address as the destination, and an ifindex in place of the ports, to a MAC address. */
TP_TABLE(neighbours, 1, tp_plain_key);

/* By the addresses alone, as Linux does by default, so that fragments stay together. */
tp_inline const struct egress_hop *choose_hop(struct tp_ctx *ctx, const struct tp_flow *flow,
					      u32 first)
{
	const struct egress_hop *hop = hops_at(ctx, first);
	u64 hash;

	if (!hop || tp_likely(hop->row == 1))
		return hop;
	hash = (tp_sum_addr(&flow->src) * 0x9e3779b97f4a7c15 ^ tp_sum_addr(&flow->dst)) *
	       0xd1342543de82ef95;
	return hops_at(ctx, first + tp_hash_range(hash, hop->row));
}

tp_inline bool find_neighbour(struct tp_ctx *ctx, const struct egress_hop *hop,
			      const struct tp_addr *towards)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct scratch *s = tp_scratch(ctx);

	s->key.src = (struct tp_addr){};
	s->key.dst = hop->gateway_family ? hop->gateway : *towards;
	s->key.word = tp_flow_word(hop->ifindex, 0, hop->gateway_family ?: flow->family, 0, false);
	tp_table_place(ctx, &neighbours, &s->key, &s->place);
	if (!tp_table_get(ctx, &neighbours, &s->key, &s->place, 0, &s->neighbour))
		return false;
	/* Linux does not see this traffic, so the control code tells it whom to keep asking. */
	tp_table_touch(ctx, &neighbours, &s->neighbour, TP_FIRM | EGRESS_NEIGHBOUR_USED,
		       TP_FOREVER);
	return true;
}

tp_inline struct tp_mac *neighbours_mac(struct tp_ctx *ctx)
{
	return (struct tp_mac *)&tp_scratch(ctx)->neighbour.record.word[TP_PLAIN_VALUE];
}

/* Leaves an Ethernet header without tags. */
tp_inline struct tp_eth *strip_vlans(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth)), old;
	u32 tags = headers->l3 - sizeof(*eth);

	if (!eth || tp_likely(!tags))
		return eth;
	old = *eth;
	old.type_be = tp_be16(headers->flow.family == 4 ? TP_ETH_IPV4 : TP_ETH_IPV6);
	if (!tp_move_head(ctx, tags))
		return NULL;
	headers->l3 -= tags;
	headers->l4 -= tags;
	headers->end -= tags;
	eth = tp_data(ctx, 0, sizeof(*eth));
	if (eth)
		*eth = old;
	return eth;
}

tp_inline int to_linux_body(struct tp_ctx *ctx, u64 reason)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);

	/* A tag is of use to Linux only if it has devices for VLANs, and fatal otherwise. */
	if (in && !in->has_vlans)
		strip_vlans(ctx);
	if (reason < TP_MAX_COUNTERS)
		tp_count(ctx, reason);
	return 0;
}
TP_COLD(hand_over, to_linux_body);

tp_inline enum tp_verdict to_linux(struct tp_ctx *ctx, u32 reason)
{
	hand_over(ctx, reason);
	return TP_NEXT;
}

tp_inline int refuse_body(struct tp_ctx *ctx, u64 mtu)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);

	tp_count(ctx, mtu ? TOO_BIG : TTL_EXPIRED);
	if (tp_headers(ctx)->flags & TP_IP_IN_IP) {
		u32 overhead = tp_unwrap(ctx);

		if (!overhead)
			return false;
		if (mtu)
			mtu -= overhead;
		tp_barrier();
	}
	if (!in || !icmp_replace(ctx, in, mtu))
		return false;
	tp_count(ctx, ERRORS_SENT);
	return true;
}
TP_COLD(answer, refuse_body);

tp_inline enum tp_verdict refuse(struct tp_ctx *ctx, u32 mtu)
{
	if ((tp_headers(ctx)->flags & (TP_TUNNELLED | TP_IP_IN_IP)) == TP_TUNNELLED)
		return to_linux(ctx, SLOW_ERROR);
	return answer(ctx, mtu) == true ? TP_BOUNCE : TP_DROP;
}

/* The part of either IP header that forwarding reads and writes. */
union ip {
	struct tp_ipv4 v4;
	u8 v6[offsetof(struct tp_ipv6, hop_limit) + 1];
};

tp_inline enum tp_verdict send(struct tp_ctx *ctx, const struct egress_hop *hop,
			       const struct egress_port *out)
{
	const struct tp_headers *headers = tp_headers(ctx);
	struct tp_eth *eth = strip_vlans(ctx);
	union ip *ip = tp_data(ctx, sizeof(*eth), sizeof(*ip));

	if (!eth || !ip)
		return TP_NEXT;
	eth->dst = *neighbours_mac(ctx);
	eth->src = *(const struct tp_mac *)out->mac;
	if (headers->flow.family == 4) {
		ip->v4.ttl--;
		ip->v4.checksum = tp_checksum_adjust(ip->v4.checksum, (u16)~tp_be16(0x100));
	} else {
		ip->v6[offsetof(struct tp_ipv6, hop_limit)]--;
	}
	ctx->packet->out_port = hop->port;
	ctx->packet->out_ifindex = hop->ifindex;
	return hop->port == ctx->packet->port ? TP_BOUNCE : TP_REDIRECT;
}

/* NULL unless the port is a bond or a VLAN. */
tp_inline const struct tp_exit *exit_of(struct tp_ctx *ctx, u32 port)
{
	const struct tp_exit *exit = tp_settings(ctx)->stacked ? exits_at(ctx, port) : NULL;

	return exit && exit->stacked ? exit : NULL;
}

/* A later fragment has its first one's ports, and so its member. */
tp_inline const struct tp_member *choose_member(const struct tp_exit *exit,
						const struct tp_flow *flow)
{
	u64 hash = (tp_sum_addr(&flow->src) * 0x9e3779b97f4a7c15 ^ tp_sum_addr(&flow->dst)) +
		   (u32)flow->word;
	u64 chosen;

	hash *= 0xbf58476d1ce4e5b9;
	chosen = tp_hash_range((hash ^ hash >> 32) * 0x94d049bb133111eb, tp_load(&exit->members));
	tp_opaque(chosen);
	return &exit->member[chosen % TP_MAX_TRUNKS];
}

/* After send(): has the frame leave by a device beneath the port, with the port's tag. */
tp_inline enum tp_verdict send_beneath(struct tp_ctx *ctx, u32 tag, struct tp_member member)
{
	struct tp_headers *headers = tp_headers(ctx);

	if (tag) {
		if (!tp_push_tag(ctx, tag))
			return tp_drop(ctx, TOO_BIG);
		headers->l3 += sizeof(tag);
		headers->l4 += sizeof(tag);
		headers->end += sizeof(tag);
	}
	ctx->packet->out_port = member.port;
	ctx->packet->out_ifindex = member.ifindex;
	return TP_REDIRECT;
}

tp_inline bool is_addressed_to(struct tp_ctx *ctx, const struct egress_port *port)
{
	const struct tp_mac *dst = tp_data(ctx, 0, sizeof(*dst));

	return dst && !((dst->word[0] ^ port->mac[0]) | (dst->word[1] ^ port->mac[1]) |
			(dst->word[2] ^ port->mac[2]));
}

/* Linux's answer, in the mirror's terms: a hop that it gives is in the scratch. */
tp_inline enum fib_answer ask_linux(struct tp_ctx *ctx, const struct tp_addr *towards, u32 *found)
{
	struct scratch *s = tp_scratch(ctx);
	enum fib_answer said = fib_ask(ctx, &s->query, towards, *found >= EGRESS_FIRST_HOP,
				       &s->asked, neighbours_mac(ctx));

	if (said == FIB_SILENT)
		return said;
	tp_count(ctx, LOOKUPS);
	if (said >= FIB_UNRESOLVED)
		*found = EGRESS_FIRST_HOP;
	else if (said == FIB_NOT_FORWARDED && tp_headers(ctx)->flags & TP_GUARDED)
		*found = EGRESS_LOCAL;
	else
		*found = EGRESS_LINUX;
	return said;
}

tp_inline enum tp_verdict route(struct tp_ctx *ctx, const struct tp_addr *towards, bool stale)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port), *out;
	const struct tp_headers *headers = tp_headers(ctx);
	const struct egress_hop *hop;
	const struct tp_exit *exit;
	struct tp_member member = {};
	enum tp_verdict verdict;
	enum fib_answer said = FIB_SILENT;
	const union ip *ip;
	bool ipv4;
	u32 found;

	/* A frame for a bridge, a macvlan or another host is not this port's to forward. */
	if (!in || !is_addressed_to(ctx, in))
		return headers->flags & TP_GUARDED ? tp_drop(ctx, FOR_HOST) : TP_NEXT;
	found = tp_trie_lookup(ctx, routes_at, towards, headers->flow.family);
	if (stale && found != EGRESS_LOCAL)
		said = ask_linux(ctx, towards, &found);
	if (found < EGRESS_FIRST_HOP) {
		if (found == EGRESS_LOCAL && headers->flags & TP_GUARDED)
			return tp_drop(ctx, FOR_HOST);
		return to_linux(ctx, found == EGRESS_LOCAL ? TP_MAX_COUNTERS : SLOW_NO_ROUTE);
	}
	/* The bond will drop it, unless it has just failed over to that member. */
	if (exit_of(ctx, ctx->packet->port) && ctx->packet->out_port & TP_WAY_STANDBY)
		return to_linux(ctx, SLOW_STANDBY);
	hop = said ? &tp_scratch(ctx)->asked
		   : choose_hop(ctx, &headers->flow, found - EGRESS_FIRST_HOP);
	tp_barrier();
	ip = tp_data(ctx, headers->l3, sizeof(*ip));
	if (!hop || !ip)
		return TP_NEXT;
	ipv4 = headers->flow.family == 4;
	if (tp_unlikely((ipv4 ? ip->v4.ttl : ip->v6[offsetof(struct tp_ipv6, hop_limit)]) <= 1))
		return refuse(ctx, 0);
	if (tp_unlikely(headers->end - headers->l3 > hop->mtu)) {
		if (ipv4 && !(ip->v4.fragment_be & tp_be16(TP_IPV4_DONT_FRAGMENT)))
			return to_linux(ctx, SLOW_FRAGMENT);
		/* No sender made this: GRO did, beneath the port. Only Linux can take it apart. */
		if (in->generic && headers->end - headers->l3 > in->mtu &&
		    !(headers->flags & TP_TUNNELLED))
			return to_linux(ctx, SLOW_MERGED);
		return refuse(ctx, hop->mtu);
	}
	out = ports_at(ctx, hop->port);
	if (!out || !tp_can_send(ctx, in->generic, out->takes_xdp_frames))
		return to_linux(ctx, SLOW_NO_PORT);
	exit = exit_of(ctx, hop->port);
	if (exit) {
		/* Only Linux knows the bond's members by now. */
		if (stale && exit->bonded && !(headers->flags & TP_VIA) && fib_is_abandoned(ctx))
			return to_linux(ctx, SLOW_NO_PORT);
		member = *choose_member(exit, &headers->flow);
		if (!member.ifindex || !tp_can_send(ctx, in->generic, member.takes_xdp_frames))
			return to_linux(ctx, SLOW_NO_PORT);
	}
	/* A packet for a gateway cannot go to Linux, so it makes do with the last address known. */
	if (said == FIB_RESOLVED) {
		if (!(headers->flags & TP_VIA) && fib_is_linuxs_turn(ctx, &tp_scratch(ctx)->query))
			return to_linux(ctx, SLOW_CONFIRM);
	} else if ((said && !(headers->flags & TP_VIA)) || !find_neighbour(ctx, hop, towards)) {
		return to_linux(ctx, SLOW_NO_NEIGHBOUR);
	}
	tp_barrier();
	verdict = send(ctx, hop, out);
	return exit && verdict != TP_NEXT ? send_beneath(ctx, exit->tag, member) : verdict;
}

/* For a packet that has a gateway of its own, and for any while the mirror is stale. */
tp_inline int route_rarely_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	const struct tp_addr *towards = &flow->dst;
	const union ip *ip;
	enum tp_verdict verdict;

	if (headers->flags & TP_VIA) {
		if (tp_trie_lookup(ctx, routes_at, &flow->dst, flow->family) == EGRESS_LOCAL)
			return tp_drop(ctx, FOR_HOST);
		tp_barrier();
		/* This one Linux will only answer. */
		ip = tp_data(ctx, headers->l3, sizeof(*ip));
		if (ip && (flow->family == 4 ? ip->v4.ttl
					     : ip->v6[offsetof(struct tp_ipv6, hop_limit)]) <= 1)
			return to_linux(ctx, SLOW_ERROR);
		towards = &ctx->packet->via;
	}
	verdict = route(ctx, towards, mirror_is_stale(ctx));
	tp_barrier();
	/* Linux would route it by its destination, and so into another network. */
	return verdict == TP_NEXT && headers->flags & TP_VIA ? tp_drop(ctx, NO_GATEWAY) : verdict;
}
TP_COLD(route_rarely, route_rarely_body);

/* Generic XDP sends the buffer that it was given, with its note of what is left to do. */
tp_inline bool keeps_offload(struct tp_ctx *ctx, enum tp_verdict verdict)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);

	return TP_PASS_KEEPS_OFFLOAD && (verdict == TP_NEXT || (in && in->generic));
}

tp_inline enum tp_verdict egress_act(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	enum tp_verdict verdict = TP_NEXT;

	if (headers->flags & (TP_BOUNCED | TP_VIA | TP_REWRITTEN | TP_ROUTE)) {
		if (headers->flags & TP_BOUNCED || tp_settings(ctx)->offline)
			verdict = TP_BOUNCE;
		else if (tp_unlikely(headers->flags & TP_VIA || mirror_is_stale(ctx)))
			verdict = route_rarely(ctx, 0);
		else
			verdict = route(ctx, &headers->flow.dst, false);
	}
	tp_barrier();
	if (tp_unlikely(headers->flags & TP_PARTIAL_CHECKSUM) && verdict != TP_DROP &&
	    !keeps_offload(ctx, verdict))
		tp_complete_checksum(ctx, 0);
	return verdict;
}

TP_FUNCTION(.act = egress_act);
