/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What happens to a packet after the last function: it leaves by Linux's routes, or goes to Linux. */
#include "egress_state.h"

#include "host_checks.h"
#include "host_conntrack.h"
#include "icmp.h"
#include "neighbour.h"
#include "slow_path.h"
#include "lower.h"

#define TP_IS_EGRESS

TP_ARRAY(exits, struct tp_exit);

/* With half of its address known to be zero, IPv4's walk fits into the registers. */
tp_inline u32 find_route(struct tp_ctx *ctx, const struct tp_addr *towards)
{
	if (tp_flow(ctx)->family == 4)
		return tp_trie_lookup(ctx, routes_at, &(struct tp_addr){ { towards->word[0] } }, 4);
	return tp_trie_lookup(ctx, routes_at, towards, 6);
}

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

/* What has been found out about a packet's way. */
struct trip {
	const struct egress_port *in;
	const struct egress_device *device; /* that it is addressed to */
	const struct egress_hop *hop; /* NULL until it is known */
	bool stale; /* the mirror is */
};

/*
 * The steps of routing give a verdict, or this. `why` is a counter, with flags of enum way. Linux
 * gets the packet only when they have returned, as a chain of calls has 512 bytes of stack in all.
 */
#define TO_LINUX(why) (ROUTED_TO_LINUX | (why))
#define ROUTED_TO_LINUX (1 << WAY_MTU_SHIFT)
/* Or this, if the next step is to decide. */
#define TO_ROUTE (ROUTED_TO_LINUX << 1)

/* Leaves the way for hand_over() in the scratch, if that is where the packet is to go. */
tp_inline int end_trip(struct tp_ctx *ctx, const struct trip *trip, u64 outcome)
{
	tp_opaque(outcome);
	if (tp_likely(!(outcome & ROUTED_TO_LINUX)))
		return outcome;
	tp_scratch(ctx)->way = way_by(trip->hop) | (u16)outcome | (trip->stale ? WAY_STALE : 0) |
			       (is_ignored(ctx, trip->device) ? WAY_IGNORED : 0);
	return ROUTED_TO_LINUX;
}

tp_inline int answer_body(struct tp_ctx *ctx, u64 mtu)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);
	u32 flags = tp_headers(ctx)->flags;

	tp_count(ctx, mtu ? TOO_BIG : TTL_EXPIRED);
	if (flags & TP_WRAPPED) {
		/* An error about any other would not reach the sender of the packet inside. */
		u32 overhead = (flags & (TP_IP_IN_IP | TP_INNER_REWRITTEN)) == TP_IP_IN_IP
				       ? tp_unwrap(ctx)
				       : 0;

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
TP_COLD(answer, answer_body);

tp_inline int refuse(struct tp_ctx *ctx, u32 mtu)
{
	if ((tp_headers(ctx)->flags & (TP_TUNNELLED | TP_WRAPPED)) != TP_TUNNELLED)
		return answer(ctx, mtu) == true ? TP_BOUNCE : TP_DROP;
	/* Linux's own route for it may well be wide enough. */
	if (tp_headers(ctx)->flags & TP_VIA)
		return tp_drop(ctx, NO_GATEWAY);
	return TO_LINUX(SLOW_ERROR);
}

tp_inline bool is_on_last_hop(struct tp_ctx *ctx)
{
	const union tp_forwarded *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

	return !ip || (tp_flow(ctx)->family == 4 ? ip->v4.ttl : ip->v6[TP_HOP_LIMIT]) <= 1;
}

tp_inline bool may_fragment(struct tp_ctx *ctx)
{
	const struct tp_ipv4 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

	return ip && tp_flow(ctx)->family == 4 &&
	       !(ip->fragment_be & tp_be16(TP_IPV4_DONT_FRAGMENT));
}

tp_inline enum tp_verdict send(struct tp_ctx *ctx, const struct egress_hop *hop,
			       const struct egress_port *out)
{
	struct tp_eth *eth = strip_vlans(ctx);
	union tp_forwarded *ip = tp_data(ctx, sizeof(*eth), sizeof(*ip));

	if (!eth || !ip)
		return tp_drop(ctx, NO_SLOW_PATH);
	eth->dst = *neighbours_mac(ctx);
	eth->src = *(const struct tp_mac *)hop->mac;
	tp_add_hops_at(ip, tp_flow(ctx)->family, -1);
	ctx->packet->out_port = hop->port;
	ctx->packet->out_ifindex = out->ifindex;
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
	return &exit->member[chosen % TP_MAX_LOWERS];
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

tp_inline bool is_addressed_to(struct tp_ctx *ctx, const struct egress_device *device)
{
	const struct tp_mac *dst = tp_data(ctx, 0, sizeof(*dst));

	return dst && tp_mac_equal(dst, (const struct tp_mac *)device->mac);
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

/* `objection` is a counter, if it is known already that Linux must have the packet. */
tp_inline int route(struct tp_ctx *ctx, struct trip *trip, const struct tp_addr *towards,
		    u32 objection)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct egress_port *in = trip->in, *out;
	const struct egress_hop *hop = NULL;
	const struct tp_exit *exit;
	struct tp_member member = {};
	enum tp_verdict verdict;
	enum fib_answer said = FIB_SILENT;
	u32 found = find_route(ctx, towards);

	if (trip->stale && found != EGRESS_LOCAL)
		said = ask_linux(ctx, towards, &found);
	if (found == EGRESS_LOCAL)
		return headers->flags & TP_GUARDED ? tp_drop(ctx, FOR_HOST) : TO_LINUX(WAY_TO_HOST);
	if (found >= EGRESS_FIRST_HOP)
		hop = said ? &tp_scratch(ctx)->asked
			   : choose_hop(ctx, &headers->flow, found - EGRESS_FIRST_HOP);
	trip->hop = hop;
	tp_barrier();
	/* Linux has the last word, unless a tunnel has hidden the source from it. */
	if (objection != SLOW_FILTER && tp_unlikely(source_is_forged(ctx, trip->device)))
		return headers->flags & TP_TUNNELLED ? tp_drop(ctx, RP_FILTER)
						     : TO_LINUX(SLOW_RP_FILTER);
	/* Linux does not know of the tunnel's header, so such a packet is measured here first. */
	if (tp_unlikely(!hop || (objection && !(headers->flags & TP_IP_IN_IP))))
		return TO_LINUX(objection ?: SLOW_NO_ROUTE);
	/* The bond will drop it, unless it has just failed over to that member. */
	if (exit_of(ctx, ctx->packet->port) && ctx->packet->out_port & TP_WAY_STANDBY)
		return TO_LINUX(objection ?: SLOW_STANDBY);
	tp_barrier();
	if (tp_unlikely(is_on_last_hop(ctx)))
		return refuse(ctx, 0);
	if (tp_unlikely(headers->end - headers->l3 > hop->mtu)) {
		if (may_fragment(ctx))
			return TO_LINUX(objection ?: SLOW_FRAGMENT);
		/* No sender made this: GRO did, beneath the port. Only Linux can take it apart. */
		if (in->generic && headers->end - headers->l3 > in->mtu &&
		    !(headers->flags & TP_TUNNELLED))
			return TO_LINUX(SLOW_MERGED);
		return refuse(ctx, hop->mtu);
	}
	out = ports_at(ctx, hop->port);
	if (objection || !out || !tp_can_send(ctx, in->generic, out->takes_xdp_frames))
		return TO_LINUX(objection ?: SLOW_NO_PORT);
	if (tp_unlikely(out->own.flags & EGRESS_EITHER(EGRESS_SHAPED)) &&
	    device_has(&out->own, EGRESS_SHAPED, headers->flow.family))
		return TO_LINUX(SLOW_FILTER | WAY_LEAVING);
	exit = exit_of(ctx, hop->port);
	if (exit) {
		/* Only Linux knows the bond's members by now. */
		if (trip->stale && exit->bonded && !(headers->flags & TP_VIA) &&
		    fib_is_abandoned(ctx))
			return TO_LINUX(SLOW_NO_PORT);
		member = *choose_member(exit, &headers->flow);
		if (!member.ifindex || !tp_can_send(ctx, in->generic, member.takes_xdp_frames))
			return TO_LINUX(SLOW_NO_PORT);
	}
	/* A packet for a gateway cannot go to Linux, so it makes do with the last address known. */
	if (said == FIB_RESOLVED) {
		if (!(headers->flags & TP_VIA) && fib_is_linuxs_turn(ctx, &tp_scratch(ctx)->query))
			return TO_LINUX(SLOW_CONFIRM);
	} else if ((said && !(headers->flags & TP_VIA)) || !find_neighbour(ctx, hop, towards)) {
		return TO_LINUX(SLOW_NO_NEIGHBOUR);
	}
	tp_barrier();
	verdict = send(ctx, hop, out);
	return exit && verdict != TP_DROP ? send_beneath(ctx, exit->tag, member) : verdict;
}

/* The place in `uppers` of the device above the port that the frame is for, or -1. */
tp_inline int find_upper_body(struct tp_ctx *ctx, u64 unused)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);

#pragma nounroll
	for (u32 i = 0; in && i < EGRESS_MAX_UPPERS && i < tp_load(&in->uppers); i++) {
		const struct egress_device *upper = uppers_at(ctx, in->first_upper + i);

		if (upper && is_addressed_to(ctx, upper))
			return in->first_upper + i;
	}
	return -1;
}
TP_COLD(find_upper, find_upper_body);

/* Where Linux would send it back to a router, the two would pass it to and fro until its TTL ends. */
tp_inline int would_loop_body(struct tp_ctx *ctx, u64 ifindex)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);
	u32 found = find_route(ctx, &tp_flow(ctx)->dst);

	/* What comes in by a macvlan mostly goes back by the port beneath. */
	return in && found >= EGRESS_FIRST_HOP &&
	       (route_leaves_by(ctx, found, ifindex, true) ||
		(ifindex != in->ifindex && route_leaves_by(ctx, found, in->ifindex, true)));
}
TP_COLD(would_loop, would_loop_body);

/* A frame that is for none of the host's devices is bridged, or dropped: Linux knows which. */
tp_inline int pass_by(struct tp_ctx *ctx)
{
	u32 flags = tp_headers(ctx)->flags;

	if (flags & TP_GUARDED)
		return tp_drop(ctx, FOR_HOST);
	if (flags & TP_WRAPPED)
		return tp_drop(ctx, NO_SLOW_PATH);
	return flags & TP_REWRITTEN ? TO_LINUX(SLOW_NO_PORT) : TP_NEXT;
}

/*
 * Under `host_filters = "ignore"` the UPF steps aside for IPsec alone. A downlink packet that no
 * policy covers then goes straight to its device, past the rules.
 */
tp_inline int may_skip_forwarding_body(struct tp_ctx *ctx, u64 unused)
{
	const struct scratch *s = tp_scratch(ctx);

	return is_ignored(ctx, &s->device) && !s->objection && tp_settings(ctx)->tun_ifindex &&
	       !is_on_last_hop(ctx) && find_route(ctx, &tp_flow(ctx)->dst) != EGRESS_LOCAL &&
	       !source_is_forged(ctx, &s->device);
}
TP_COLD(may_skip_forwarding, may_skip_forwarding_body);

/* Leaves the device and any objection in the scratch, and gives TO_ROUTE; or settles the packet. */
tp_inline int examine(struct tp_ctx *ctx, const struct egress_port *in)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	struct scratch *s = tp_scratch(ctx);
	int objection = NO_OBJECTION;

	if (in->own.flags & EGRESS_IPSEC && headers->flags & (TP_REWRITTEN | TP_ROUTE)) {
		objection = judge_by_ipsec(ctx, in->own.flags);
		if (objection != NO_OBJECTION && objection != SLOW_IPSEC)
			return tp_drop(ctx, IPSEC_REQUIRED);
	}
	s->objection = objection;
	s->device = in->own;
	if (!is_addressed_to(ctx, &in->own)) {
		const struct egress_device *upper = uppers_at(ctx, find_upper(ctx, 0));

		if (!upper)
			return pass_by(ctx);
		s->device = *upper;
	}
	tp_barrier();
	if ((headers->flags & (TP_UNSERVED | TP_REWRITTEN)) == TP_UNSERVED) {
		if (would_loop(ctx, s->device.ifindex) == true)
			return tp_drop(ctx, NO_SERVICE);
		if (!(headers->flags & (TP_ROUTE | TP_FOR_LINUX)))
			return TP_NEXT;
	}
	if (headers->flags & TP_FOR_LINUX) {
		/* The UPF's device goes with the process, and its routes do too. */
		if (mirror_is_stale(ctx))
			return tp_drop(ctx, NO_SLOW_PATH);
		return TO_LINUX(SLOW_FILTER |
				(may_skip_forwarding(ctx, 0) == true ? WAY_IS_PORT : 0));
	}
	if (!s->objection && is_filtered(ctx, &s->device))
		s->objection = SLOW_FILTER;
	if (!s->objection && s->device.flags & EGRESS_INDIRECT)
		s->objection = SLOW_NO_PORT;
	if (!s->objection && conntrack_must_see(ctx, TP_TCP_FIN | TP_TCP_RST))
		s->objection = SLOW_CLOSE;
	s->towards = flow->dst;
	if (headers->flags & TP_VIA) {
		if (find_route(ctx, &flow->dst) == EGRESS_LOCAL)
			return tp_drop(ctx, FOR_HOST);
		tp_barrier();
		/* This one Linux will only answer. */
		if (is_on_last_hop(ctx))
			return TO_LINUX(SLOW_ERROR);
		s->towards = ctx->packet->via;
	}
	return TO_ROUTE;
}

/*
 * These two are for all but a plain frame to the port's own address, while the mirror holds and the
 * host has neither filters nor IPsec. In one function, the verifier would try each way through the
 * first on the second.
 */
tp_inline int examine_rarely_body(struct tp_ctx *ctx, u64 unused)
{
	struct trip trip = { .in = ports_at(ctx, ctx->packet->port),
			     .device = &tp_scratch(ctx)->device };
	int outcome = trip.in ? examine(ctx, trip.in) : tp_drop(ctx, NO_SLOW_PATH);

	trip.stale = mirror_is_stale(ctx);
	return end_trip(ctx, &trip, outcome);
}
TP_COLD(examine_rarely, examine_rarely_body);

tp_inline int route_rarely_body(struct tp_ctx *ctx, u64 is_stale)
{
	const struct scratch *s = tp_scratch(ctx);
	struct trip trip = { ports_at(ctx, ctx->packet->port), &s->device, .stale = is_stale };

	if (!trip.in)
		return TP_DROP;
	return end_trip(ctx, &trip, route(ctx, &trip, &s->towards, s->objection));
}
TP_COLD(route_rarely, route_rarely_body);

/* Generic XDP sends the buffer that it was given, with its note of what is left to do. */
tp_inline bool keeps_offload(struct tp_ctx *ctx, enum tp_verdict verdict)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);

	/* What is marked as tunnelled gets a new buffer: see tp_finish(). */
	return TP_PASS_KEEPS_OFFLOAD &&
	       ((verdict == TP_NEXT && !(tp_headers(ctx)->flags & TP_TUNNELLED)) ||
		(in && in->generic));
}

tp_inline enum tp_verdict egress_route(struct tp_ctx *ctx)
{
	struct trip trip = { .in = ports_at(ctx, ctx->packet->port) };
	int outcome;

	if (tp_unlikely(tp_headers(ctx)->flags & (TP_VIA | TP_UNSERVED | TP_FOR_LINUX) ||
			!trip.in || may_object(ctx, &trip.in->own) ||
			!is_addressed_to(ctx, &trip.in->own) || mirror_is_stale(ctx) ||
			conntrack_must_see(ctx, TP_TCP_FIN | TP_TCP_RST))) {
		outcome = examine_rarely(ctx, 0);
		if (outcome == TO_ROUTE)
			outcome = route_rarely(ctx, mirror_is_stale(ctx));
	} else {
		trip.device = &trip.in->own;
		outcome = end_trip(ctx, &trip, route(ctx, &trip, &tp_flow(ctx)->dst, NO_OBJECTION));
	}
	if (tp_likely(outcome != ROUTED_TO_LINUX))
		return outcome;
	return hand_over(ctx, tp_scratch(ctx)->way) == TP_NEXT ? TP_NEXT : TP_DROP;
}

tp_inline enum tp_verdict pretend_to_route(struct tp_ctx *ctx)
{
	u32 flags = tp_headers(ctx)->flags;

	if (tp_unlikely(tp_settings(ctx)->feeds_linux) &&
	    (flags & (TP_REWRITTEN | TP_WRAPPED | TP_VIA)) == TP_REWRITTEN &&
	    defer_source(ctx, true) != true)
		return tp_drop(ctx, NO_SLOW_PATH);
	return flags & TP_FOR_LINUX ? TP_NEXT : TP_BOUNCE;
}

tp_inline enum tp_verdict egress_act(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const u32 routed = TP_VIA | TP_REWRITTEN | TP_ROUTE;
	enum tp_verdict verdict = TP_NEXT;

	if (tp_unlikely((headers->flags & (TP_LOOKALIKE | TP_REWRITTEN)) == TP_LOOKALIKE))
		cancel_deferred(ctx, 0);
	if (headers->flags & TP_BOUNCED)
		verdict = TP_BOUNCE;
	else if (tp_settings(ctx)->offline)
		verdict = headers->flags & routed ? pretend_to_route(ctx) : TP_NEXT;
	else if (headers->flags & (routed | TP_UNSERVED | TP_FOR_LINUX))
		verdict = egress_route(ctx);
	tp_barrier();
	if (tp_unlikely(headers->flags & TP_PARTIAL_CHECKSUM) && verdict != TP_DROP &&
	    !keeps_offload(ctx, verdict))
		tp_complete_checksum(ctx, 0);
	return verdict;
}

/* Each round walks one step further, and fetches the next. */
tp_inline void egress_ahead(struct tp_ctx *ctx, u32 round)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct tp_trie_walk walk = tp_trie_start(ctx, routes_at, &flow->dst, flow->family);

	for (u32 step = 0; step < round && tp_trie_width(&walk); step++)
		tp_trie_step(ctx, routes_at, &walk);
	if (tp_trie_width(&walk))
		tp_prefetch(tp_trie_next(ctx, routes_at, &walk));
}

tp_inline bool egress_needs_round(struct tp_ctx *ctx, u32 round)
{
	return tp_settings(ctx)->has_many_routes;
}

TP_FUNCTION(.ahead = egress_ahead, .rounds = 3, .needs_round = egress_needs_round,
	    .act = egress_act);
