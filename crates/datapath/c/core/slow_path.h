/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Gives Linux a packet that the fast path may not send, or cannot. */
#pragma once

#include <twinpath/address_filter.h>
#include <twinpath/ip_in_ip.h>

#include "tc_redirect_request.h"
#include "egress_state.h"

#define DEFER_TRIES 3

/* hand_over() takes one word: a counter in its lowest byte, these, an MTU and an interface. */
enum way {
	WAY_TO_HOST = 0xff, /* in the place of the counter */
	WAY_LEAVING = 1 << 8, /* the filter is on the way out, and not on the way in */
	WAY_IGNORED = 1 << 9, /* the packet is to meet no hook of netfilter's */
	WAY_LACKS_HOOK = 1 << 10,
	WAY_IS_PORT = 1 << 11,
	WAY_STALE = 1 << 12, /* no process runs */
};

#define WAY_MTU_SHIFT 16
#define WAY_IFINDEX_SHIFT 32

/* `hop` is NULL where Linux alone knows it. */
tp_inline u64 way_by(const struct egress_hop *hop)
{
	if (!hop)
		return 0xffffull << WAY_MTU_SHIFT;
	return (u64)hop->ifindex << WAY_IFINDEX_SHIFT |
	       (u64)(hop->mtu < 0xffff ? hop->mtu : 0xffff) << WAY_MTU_SHIFT |
	       (hop->lacks_hook ? WAY_LACKS_HOOK : 0) |
	       (hop->port != EGRESS_NO_PORT ? WAY_IS_PORT : 0);
}

/*
 * After deferred_find(): puts the draft into the table, or renews its like. `how` has a state, and
 * in bit 0 whether a record was found. Gives 1 if it is there.
 */
tp_inline int defer_draft_body(struct tp_ctx *ctx, u64 how)
{
	struct tp_insert *work = &deferred_work(ctx)->insert;
	const u64 *old = work->other.record.word, *new = work->draft.word;
	u32 expiry = work->now + DEFERRED_SECONDS, state = how & DEFERRED_WRAP;

	if (how & 1) {
		if (!((old[DEFERRED_VALUE] ^ new[DEFERRED_VALUE]) |
		      (old[DEFERRED_VALUE + 1] ^ new[DEFERRED_VALUE + 1]) |
		      (old[DEFERRED_PORTS] ^ new[DEFERRED_PORTS]) |
		      (tp_control_state(work->other.record.control) ^ state))) {
			tp_table_touch(ctx, &deferred, &work->other, state, expiry);
			return true;
		}
		tp_table_remove(ctx, &deferred, &work->other);
	}
	work->draft.control = tp_control(tp_control_kind(work->draft.control), state, expiry);
	tp_barrier();
	/* After TP_EXISTS, the next try compares. */
	return tp_table_insert(ctx, &deferred, work) == TP_INSERTED;
}
TP_COLD(defer_draft, defer_draft_body);

tp_inline bool defer(struct tp_ctx *ctx, const struct tp_flow *key, u32 own, u32 state,
		     const struct tp_addr *address, u32 ports_be)
{
	struct tp_record *draft = deferred_draft(ctx, key, own);

	__builtin_memcpy(&draft->word[DEFERRED_VALUE], address, sizeof(*address));
	draft->word[DEFERRED_PORTS] |= (u64)ports_be << 32;
#pragma nounroll
	for (u32 i = 0; i < DEFER_TRIES; i++)
		if (defer_draft(ctx, state | (deferred_find(ctx, 0) & 1)) == true)
			return true;
	return false;
}

/*
 * Leaves the record by which `seen` becomes `sent`. With an MTU in `how`, it is then to be wrapped.
 * Above that may be DEFERRED_OWN. Gives 1 if it is there.
 */
tp_inline int defer_flow_body(struct tp_ctx *ctx, u64 how)
{
	struct deferred_work *work = deferred_work(ctx);
	u32 mtu = (u16)how, own = how >> 16 & DEFERRED_OWN;
	const struct tp_addr *address = mtu ? &work->sent.dst : &work->sent.src;
	struct tp_flow *portless = &work->insert.key[1];
	u32 state = mtu ? DEFERRED_WRAP : 0;

	if (!defer(ctx, &work->seen, own, state, address, mtu ?: work->sent.word))
		return false;
	if (!(tp_headers(ctx)->flags & TP_LATER_FRAGMENT))
		return true;
	/* Linux may drop or delay the first fragment, and then nothing tells this one's ports. */
	*portless = work->seen;
	portless->word = portless->word >> 32 << 32;
	return defer(ctx, portless, own, state, address, mtu);
}
TP_COLD(defer_flow, defer_flow_body);

/* Has what Linux answers to `seen` look like an answer to the packet that arrived. */
tp_inline int defer_answers_body(struct tp_ctx *ctx, u64 unused)
{
	struct deferred_work *work = deferred_work(ctx);
	const struct tp_flow *arrived = &ctx->packet->arrived;
	struct tp_flow *answer = &work->insert.key[1];

	*answer = tp_flow_reverse(&work->seen);
	return defer(ctx, answer, DEFERRED_OWN, 0, &arrived->dst, tp_flow_reverse(arrived).word);
}
TP_COLD(defer_answers, defer_answers_body);

/* Removes the record of `seen`, if it has one. `own` is DEFERRED_OWN or zero. */
tp_inline void forget_deferred(struct tp_ctx *ctx, u32 own)
{
	struct deferred_work *work = deferred_work(ctx);

	deferred_draft(ctx, &work->seen, own);
	if (deferred_find(ctx, 0) == true)
		tp_table_remove(ctx, &deferred, &work->insert.other);
}

/*
 * Gives a rewritten packet the source that it arrived with. Gives 0 if it could not then get the
 * new one as it leaves.
 *
 * A port that changes alone goes with the other end's address. The balancer changes a client's when
 * the backend could not tell two connections apart, and Linux could not either. So where no address
 * changes, Linux sees a reply as it came.
 */
tp_inline int defer_source_body(struct tp_ctx *ctx, u64 has_hook)
{
	const struct tp_flow *arrived = &ctx->packet->arrived;
	struct deferred_work *work = deferred_work(ctx);
	struct tp_flow *seen = &work->seen;
	bool is_error = tp_headers(ctx)->flags & TP_QUOTE_REWRITTEN;

	if (!is_error)
		*seen = *tp_flow(ctx);
	else if (deferred_read_quote(ctx, 0) != true)
		return true;
	/* A function has made another packet of it. */
	if (seen->protocol != arrived->protocol || seen->family != arrived->family)
		return true;
	if (!tp_addr_equal(&seen->src, &arrived->src) ||
	    (tp_headers(ctx)->flags & TP_REPLY && tp_addr_equal(&seen->dst, &arrived->dst))) {
		u32 ports_be = arrived->word;

		if (!tp_addr_equal(&seen->dst, &arrived->dst))
			ports_be = (u16)ports_be | (u32)seen->dport_be << 16;
		work->sent = *seen;
		seen->src = arrived->src;
		seen->word = seen->word >> 32 << 32 | ports_be;
		if (!has_hook || defer_flow(ctx, 0) != true)
			return false;
		work->sent = *seen;
		deferred_rewrite(ctx, is_error);
	} else {
		/* The same ports may just have been used with another translation. */
		forget_deferred(ctx, 0);
	}
	if (!is_error &&
	    (!tp_addr_equal(&seen->dst, &arrived->dst) || (u32)(seen->word ^ arrived->word)))
		defer_answers(ctx, 0);
	return true;
}
TP_COLD(defer_source, defer_source_body);

/* Leaves the backend in `seen` to a record, and puts its stand-in there. Gives 1 if it could. */
tp_inline int defer_backend_body(struct tp_ctx *ctx, u64 ifindex)
{
	struct deferred_work *work = deferred_work(ctx);
	const struct tp_flow *arrived = &ctx->packet->arrived;
	u8 tag = tp_fold_address(&arrived->dst) * 0x9e3779b1 >> 24;

	work->sent.dst = work->seen.dst;
	work->seen.dst = deferred_stand_in(arrived->family, ifindex, tag);
	return ifindex && defer_flow(ctx, DEFERRED_OWN << 16 | 0xffff) == true;
}
TP_COLD(defer_backend, defer_backend_body);

/*
 * Unwraps a packet for direct return, and addresses it to its backend, so that the host's rules see
 * what they would under `dnat`. Gives 0 if that cannot be done.
 */
tp_inline int defer_wrap_body(struct tp_ctx *ctx, u64 way)
{
	struct deferred_work *work = deferred_work(ctx);
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow *tunnel = &work->insert.key[1];
	bool is_across = headers->flow.family != ctx->packet->arrived.family;

	*tunnel = deferred_tunnel(&headers->flow);
	if (!defer(ctx, tunnel, 0, 0, &headers->flow.src, 0))
		return false;
	work->seen = ctx->packet->arrived;
	work->seen.dst = headers->flow.dst;
	if (!tp_unwrap(ctx) || !tp_add_hops(ctx, 1) ||
	    (is_across && defer_backend(ctx, way >> WAY_IFINDEX_SHIFT) != true))
		return false;
	work->sent = ctx->packet->arrived;
	if (defer_flow(ctx, (u16)(way >> WAY_MTU_SHIFT)) != true)
		return false;
	work->sent = work->seen;
	deferred_rewrite(ctx, false);
	defer_answers(ctx, 0);
	headers->flags |= TP_TUNNELLED;
	return true;
}
TP_COLD(defer_wrap, defer_wrap_body);

/* Removes the records that would translate this packet, or Linux's answer to it, as it leaves. */
tp_inline int cancel_deferred_body(struct tp_ctx *ctx, u64 unused)
{
	struct deferred_work *work = deferred_work(ctx);

	work->seen = *tp_flow(ctx);
#pragma nounroll
	for (u32 own = 0; own <= DEFERRED_OWN; own += DEFERRED_OWN) {
		forget_deferred(ctx, own);
		work->seen = tp_flow_reverse(tp_flow(ctx));
	}
	return 0;
}
TP_COLD(cancel_deferred, cancel_deferred_body);

/* Has TC send the packet, which has then made its hop here. */
tp_inline bool send_by_tc(struct tp_ctx *ctx, u64 way)
{
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);
	struct tp_headers *headers = tp_headers(ctx);
	u32 ifindex = headers->flags & TP_FOR_LINUX ? tp_settings(ctx)->tun_ifindex
						    : way >> WAY_IFINDEX_SHIFT;

	/* No NIC finishes a checksum over fragments. This flag has the buffer made anew. */
	if ((u8)way == SLOW_FRAGMENT && in && !in->generic)
		headers->flags |= TP_TUNNELLED;
	return strip_vlans(ctx) && tp_add_hops(ctx, -1) &&
	       tc_redirect_ask(ctx, ifindex, way >> WAY_MTU_SHIFT);
}

/* What the packet's way to Linux is to be. */
enum passage {
	AS_IT_IS,
	DEFER_SOURCE = 1 << 0,
	DEFER_WRAP = 1 << 1,
	SEND = 1 << 2,
	ARRIVE_AT_TUN = 1 << 3,
	NO_PASSAGE = 1 << 4,
};

tp_inline u32 choose_passage(struct tp_ctx *ctx, u64 way)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u32 reason = (u8)way, flags = headers->flags, passage = AS_IT_IS;
	bool is_judged = reason == SLOW_IPSEC || reason == SLOW_RP_FILTER || reason == SLOW_ERROR ||
			 reason == SLOW_STANDBY;

	/* Linux would take a packet from one of its own addresses for a forgery. */
	if (flags & TP_WRAPPED) {
		if (reason == SLOW_IPSEC)
			return AS_IT_IS;
		if (reason != SLOW_FILTER || way & WAY_LEAVING || tp_is_icmp_error(&headers->flow))
			return SEND;
		/* The UPF steps aside for the host's rules, but was at this packet as they came. */
		return flags & TP_IP_IN_IP ? DEFER_WRAP : NO_PASSAGE;
	}
	if (flags & TP_REWRITTEN && !(flags & TP_VIA))
		passage |= DEFER_SOURCE;
	if (way & WAY_IGNORED && way & WAY_IS_PORT && !is_judged)
		return passage | SEND;
	/* The routes to subscribers lead there, so rp_filter and conntrack expect it from there. */
	if (flags & TP_TUNNELLED && tp_settings(ctx)->tun_ifindex && !(way & WAY_STALE))
		passage |= ARRIVE_AT_TUN;
	return passage;
}

/* Gives TP_NEXT, or TP_DROP. */
tp_inline int hand_over_body(struct tp_ctx *ctx, u64 way)
{
	const struct egress_settings *settings = tp_settings(ctx);
	const struct egress_port *in = ports_at(ctx, ctx->packet->port);
	bool has_hook = !(way & WAY_LACKS_HOOK), done = true;
	u32 reason = (u8)way, passage;

	/* A tag is of use to Linux only if it has devices for VLANs, and fatal otherwise. */
	if (in && !in->has_vlans)
		strip_vlans(ctx);
	if (reason == WAY_TO_HOST)
		return TP_NEXT;
	/* Linux would route it by its destination, and so into another network. */
	if (tp_headers(ctx)->flags & TP_VIA && reason != SLOW_ERROR) {
		tp_count(ctx, reason);
		return tp_drop(ctx, NO_GATEWAY);
	}
	tp_barrier();
	passage = choose_passage(ctx, way);
	tp_opaque(passage);
	if (passage & DEFER_SOURCE)
		done = defer_source(ctx, has_hook) == true;
	else if (passage & DEFER_WRAP)
		done = has_hook && defer_wrap(ctx, way) == true;
	if (done && passage & SEND)
		done = send_by_tc(ctx, way);
	else if (done && passage & ARRIVE_AT_TUN)
		done = tc_redirect_ask(ctx, settings->tun_ifindex, TC_REDIRECT_ARRIVE);
	if (!done || passage & NO_PASSAGE)
		return tp_drop(ctx, NO_SLOW_PATH);
	if (passage & SEND && way & WAY_IGNORED)
		tp_count(ctx, PAST_FILTERS);
	tp_count(ctx, reason);
	return TP_NEXT;
}
TP_COLD(hand_over, hand_over_body);
