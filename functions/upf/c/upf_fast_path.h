/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A short cut for the usual packet: one that goes into a tunnel over IPv4, or TCP or UDP that comes
 * out of one, by a rule with UPF_FAST. It has fixed offsets and makes no call of ours.
 *
 * It judges nothing. Until a packet has paid its bit rate it has changed nothing either, and at
 * any doubt it leaves the packet to upf_any().
 */
#pragma once

#include "upf_match.h"
#include "upf_meter.h"
#include "upf_rewrite.h"

#define UPF_NOT_FAST (-1)

/* What follows the Ethernet header. Without a container, it ends after `gtpu`. */
struct upf_fast_tunnel {
	struct upf_outer4 outer;
	struct gtpu gtpu;
	struct gtpu_options options;
	struct gtpu_unit container;
} TP_WIRE;

#define UPF_BARE ((u32)offsetof(struct upf_fast_tunnel, options))
#define UPF_CONTAINED ((u32)sizeof(struct upf_fast_tunnel))

/* With it the kernel engine waits for the meters while it waits for the rule, and not afterwards. */
tp_inline struct upf_hint *upf_fast_hint(struct tp_ctx *ctx)
{
	return !TP_PREFETCHES && tp_settings(ctx)->has_hints
		       ? upf_hints_at(ctx, tp_scratch(ctx)->bucket)
		       : NULL;
}

/* The scratch's key's first rule, or the empty one at place 0. */
tp_inline const struct upf_rule *upf_fast_first_rule(struct tp_ctx *ctx)
{
	const struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_hint *hint;
	const struct upf_rule *rule;

	if (TP_PREFETCHES)
		return upf_rule(ctx);
	rule = upf_rules_at(ctx, upf_head(ctx, s->bucket));
	hint = upf_fast_hint(ctx);
	if (hint) {
		tp_fetch_early(upf_buckets_at(ctx, tp_load(&hint->bucket)));
		tp_fetch_early(upf_usages_at(ctx, tp_load(&hint->usage)));
	}
	if (tp_likely(!rule || (rule->key == s->key && rule->space == s->space)))
		return rule;
	return upf_rules_at(ctx, upf_follow(ctx, tp_load(&rule->chain), s->space, s->key));
}

/* Open5GS puts a rule for router solicitations before every session's default, so it tries two. */
tp_inline const struct upf_rule *upf_fast_rule(struct tp_ctx *ctx, const struct upf_rule *rule,
					       const struct tp_flow *flow, u32 qfi)
{
	enum upf_match match = upf_try_rule(rule, flow, qfi);
	const struct upf_session *session;

	if (tp_unlikely(match != UPF_MATCH)) {
		rule = match == UPF_MISS ? upf_rules_at(ctx, rule->next) : NULL;
		if (!rule || upf_try_rule(rule, flow, qfi) != UPF_MATCH)
			return NULL;
	}
	if (tp_unlikely(!(rule->flags & UPF_FAST)))
		return NULL;
	if (!(rule->flags & UPF_QUEUED))
		return rule;
	session = upf_sessions_at(ctx, rule->session);
	return session && !(u32)tp_load(&session->queue[rule->flags & UPF_DOWNLINK]) ? rule : NULL;
}

/* What upf_admit() does while the URRs are far from their marks. */
tp_inline int upf_fast_admit(struct tp_ctx *ctx, const struct upf_rule *rule, u32 direction,
			     u32 length)
{
	const u32 *indices = rule->first_usages;
	struct upf_usage *first = NULL, *second = NULL;
	struct upf_bucket *bucket = upf_buckets_at(ctx, rule->first_bucket);
	struct upf_hint *hint = upf_fast_hint(ctx);

	if (hint && tp_unlikely((hint->bucket ^ rule->first_bucket) | (hint->usage ^ indices[0])))
		*hint = (struct upf_hint){ rule->first_bucket, indices[0] };
	/* BPF cannot prefetch, but a load lets this miss overlap with the URR's. */
	if (!TP_PREFETCHES && bucket)
		(void)tp_load(&bucket->due);
	if (tp_likely(rule->urrs)) {
		first = upf_usages_at(ctx, indices[0]);
		if (tp_unlikely(!first || upf_is_near(first, length)))
			return UPF_NOT_FAST;
	}
	if (tp_unlikely(rule->urrs > 1)) {
		second = upf_usages_at(ctx, indices[1]);
		if (!second || upf_is_near(second, length))
			return UPF_NOT_FAST;
	}
	if (tp_likely(rule->qers)) {
		u64 now = tp_now_ns(ctx) << UPF_TICK_BITS;

		if (tp_unlikely(!bucket || !upf_pay(bucket, now, tp_settings(ctx)->burst, length)))
			return UPF_NOT_FAST;
	}
	if (tp_likely(first) &&
	    tp_unlikely(!upf_count_one(ctx, first, indices[0], direction, length)))
		return tp_drop(ctx, NO_SESSION);
	if (tp_unlikely(second))
		upf_count_one(ctx, second, indices[1], direction, length);
	return TP_NEXT;
}

tp_inline int upf_fast_downlink(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u32 length = headers->end - headers->l3, room, sender;
	struct upf_fast_tunnel *tunnel;
	int verdict;

	rule = upf_fast_rule(ctx, rule, &headers->flow, UPF_NO_QFI);
	if (tp_unlikely(!rule || headers->flags & TP_PARTIAL_CHECKSUM ||
			length + UPF_CONTAINED > TP_MAX_IP_LENGTH))
		return UPF_NOT_FAST;
	verdict = upf_fast_admit(ctx, rule, UPF_DOWNLINK, length);
	if (tp_unlikely(verdict != TP_NEXT))
		return verdict;
	upf_pick_tx_queue(ctx, rule, UPF_NO_QFI);
	upf_clamp_syn(ctx);
	sender = tp_keep_sender(ctx);
	room = rule->flags & UPF_MARKS ? UPF_CONTAINED : UPF_BARE;
	if (tp_unlikely(!upf_reframe(ctx, headers->l3, headers->end, room, TP_ETH_IPV4)))
		return tp_drop(ctx, NO_ROOM);
	/* Without a container this reaches into the payload, which is longer than one. */
	tunnel = tp_data(ctx, UPF_ETH, sizeof(*tunnel));
	if (tp_unlikely(!tunnel))
		return tp_drop(ctx, NO_ROOM);
	length += room - sizeof(tunnel->outer);
	upf_write_outer4(ctx, rule, &tunnel->outer, rule->ipv4_be, sizeof(struct tp_udp) + length);
	tp_headers(ctx)->flags |= sender;
	tunnel->gtpu = upf_header(rule, room == UPF_CONTAINED, length);
	if (room == UPF_CONTAINED) {
		tunnel->options = (struct gtpu_options){ .next_type = GTPU_CONTAINER };
		tunnel->container = upf_container(rule);
	}
	return TP_NEXT;
}

/* `size` is the tunnel's headers' and `family` the payload's. Both are constants. */
tp_inline int upf_fast_unwrap(struct tp_ctx *ctx, const struct upf_rule *rule, u32 size, u8 family,
			      u32 qfi, u32 end)
{
	const u32 l3 = UPF_ETH + size;
	const u32 ip_size = family == 4 ? sizeof(struct tp_ipv4) : sizeof(struct tp_ipv6);
	const u8 *frame = tp_data(ctx, 0, l3 + ip_size + sizeof(struct tp_udp));
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow inner, *flow = &inner;
	int verdict;

	if (tp_unlikely(!frame))
		return UPF_NOT_FAST;
	end = family == 4 ? tp_fast_ipv4(ctx, flow, (const void *)(frame + l3), l3, end)
			  : tp_fast_ipv6(ctx, flow, (const void *)(frame + l3), l3, end);
	if (tp_unlikely(!end))
		return UPF_NOT_FAST;
	rule = upf_fast_rule(ctx, rule, flow, qfi);
	if (tp_unlikely(!rule || !upf_owns(ctx, rule, family, &flow->src) ||
			!upf_is_harmless(ctx, flow) || upf_may_outgrow_gateway(ctx, end - l3)))
		return UPF_NOT_FAST;
	verdict = upf_fast_admit(ctx, rule, 0, end - l3);
	if (tp_unlikely(verdict != TP_NEXT))
		return verdict;
	if (tp_unlikely(!upf_reframe(ctx, l3, end, 0, family == 4 ? TP_ETH_IPV4 : TP_ETH_IPV6)))
		return tp_drop(ctx, NO_ROOM);
	tp_keep_sender(ctx);
	headers->flow = *flow;
	tp_fast_offsets(headers, UPF_ETH + ip_size, end - size);
	headers->flags = TP_HAS_SENDER;
	upf_direct(ctx, rule, flow, false);
	upf_pick_tx_queue(ctx, rule, qfi);
	upf_clamp_syn(ctx);
	return TP_NEXT;
}

tp_inline int upf_fast_uplink(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	const struct {
		struct upf_fast_tunnel tunnel;
		u8 first; /* of the payload, behind a container */
	} TP_WIRE *all = tp_data(ctx, UPF_ETH, sizeof(*all));
	const struct upf_fast_tunnel *tunnel = (const void *)all;
	const struct tp_headers *headers = tp_headers(ctx);
	u32 length, end, qfi;

	if (tp_unlikely(headers->l4 != UPF_ETH + sizeof(struct tp_ipv4) || !all))
		return UPF_NOT_FAST;
	length = tp_be16(tunnel->gtpu.length_be);
	end = UPF_ETH + UPF_BARE + length;
	if (tp_unlikely(length + sizeof(struct gtpu_datagram) >
			tp_be16(tunnel->outer.udp.length_be)))
		return UPF_NOT_FAST;
	if (tunnel->gtpu.flags == GTPU_VERSION)
		return *(const u8 *)&tunnel->options >> 4 == 4
			       ? upf_fast_unwrap(ctx, rule, UPF_BARE, 4, UPF_NO_QFI, end)
			       : upf_fast_unwrap(ctx, rule, UPF_BARE, 6, UPF_NO_QFI, end);
	if (tp_unlikely(!(tunnel->gtpu.flags & GTPU_HAS_EXTENSION) ||
			tunnel->options.next_type != GTPU_CONTAINER ||
			tunnel->container.units != 1 || tunnel->container.next_type))
		return UPF_NOT_FAST;
	qfi = tunnel->container.content[1] & GTPU_QFI;
	return tp_likely(all->first >> 4 == 4)
		       ? upf_fast_unwrap(ctx, rule, UPF_CONTAINED, 4, qfi, end)
		       : upf_fast_unwrap(ctx, rule, UPF_CONTAINED, 6, qfi, end);
}

/* Gives a verdict, or UPF_NOT_FAST. */
tp_inline int upf_fast(struct tp_ctx *ctx)
{
	const struct upf_rule *rule = upf_fast_first_rule(ctx);

	if (tp_unlikely(!rule || tp_settings(ctx)->is_slow_path || upf_is_aside(ctx)))
		return UPF_NOT_FAST;
	return upf_is_tunnelled(ctx) ? upf_fast_uplink(ctx, rule) : upf_fast_downlink(ctx, rule);
}
