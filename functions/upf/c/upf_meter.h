/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Bit rates and usage, on words that all CPU slots of both engines share. Nothing here waits. */
#pragma once

#include "upf_state.h"

/* The bases move on whenever one of a usage word's top bits changes: each 2^20 packets. */
#define UPF_REBASE_SHIFT 61

tp_inline u32 upf_payload_length(struct tp_ctx *ctx)
{
	return tp_scratch(ctx)->end - tp_scratch(ctx)->payload;
}

/* The place of the matched rule's `nth` URR. */
tp_inline u32 upf_nth_usage(struct tp_ctx *ctx, u64 nth)
{
	const struct upf_rule_rest *rest = upf_rest(ctx);

	tp_opaque(nth);
	return rest ? rest->usages[nth % UPF_MAX_URRS] : 0;
}

tp_inline struct upf_bucket *upf_nth_bucket(struct tp_ctx *ctx, u64 nth)
{
	const struct upf_rule_rest *rest = upf_rest(ctx);

	tp_opaque(nth);
	return rest ? upf_buckets_at(ctx, rest->buckets[nth % UPF_MAX_QERS]) : NULL;
}

tp_inline u64 upf_cost(const struct upf_bucket *bucket, u32 length)
{
	return tp_load(&bucket->cost) * length >> UPF_COST_BITS;
}

/* A packet passes unless those before it have paid for more than `burst` beyond now. */
tp_inline bool upf_pay(struct upf_bucket *bucket, u64 now, u64 burst, u32 length)
{
	u64 due = tp_load(&bucket->due), cost = upf_cost(bucket, length);

	if (tp_unlikely(due > now + burst))
		return false;
	/* Idle time earns nothing. If this fails, another CPU has just seen to that. */
	if (due < now && tp_cas(&bucket->due, due, now + cost) == due)
		return true;
	if (tp_likely(tp_fetch_add(&bucket->due, cost) <= now + burst))
		return true;
	tp_add(&bucket->due, -cost);
	return false;
}

/* The number nearest to `base` whose low `bits` are those of `low`. */
tp_inline u64 upf_widen(u64 base, u64 low, u32 bits)
{
	return base + ((long long)((low - base) << (64 - bits)) >> (64 - bits));
}

tp_inline u64 upf_bytes(const struct upf_usage *usage, u32 direction)
{
	return upf_widen(tp_load(&usage->base_bytes[direction]),
			 tp_load(&usage->word[direction]) >> 1, UPF_USAGE_BYTE_BITS);
}

/* Whether a mark is reached, or would be by `more` bytes in either direction. */
tp_inline bool upf_reached(const struct upf_usage *usage, const struct upf_marks *marks, u32 more)
{
	u64 uplink = upf_bytes(usage, 0) + more, downlink = upf_bytes(usage, 1);

	return uplink >= tp_load(&marks->direction[0]) ||
	       downlink + more >= tp_load(&marks->direction[1]) ||
	       uplink + downlink >= tp_load(&marks->total);
}

tp_inline int upf_rebase_body(struct tp_ctx *ctx, u64 place)
{
	struct upf_usage *usage = upf_usages_at(ctx, place >> 1);
	struct upf_usage_rest *rest = upf_usage_rests_at(ctx, place >> 1);
	u64 direction = place & 1, old_bytes, old_packets, word, bytes, packets;

	if (!usage || !rest)
		return 0;
	old_bytes = tp_load_ordered(&usage->base_bytes[direction]);
	old_packets = tp_load_ordered(&rest->base_packets[direction]);
	word = tp_load(&usage->word[direction]) >> 1;
	bytes = upf_widen(old_bytes, word, UPF_USAGE_BYTE_BITS);
	packets = upf_widen(old_packets, (word - bytes) >> UPF_USAGE_BYTE_BITS,
			    UPF_USAGE_PACKET_BITS);
	/* A CPU slot that was held up here must not move them back. */
	tp_cas(&usage->base_bytes[direction], old_bytes, bytes);
	tp_cas(&rest->base_packets[direction], old_packets, packets);
	return 0;
}
TP_COLD(upf_rebase, upf_rebase_body);

/* Counts a packet in the URR at `index`. False if that has had its last report. */
tp_inline bool upf_count_one(struct tp_ctx *ctx, struct upf_usage *usage, u32 index, u32 direction,
			     u32 length)
{
	u64 add = ((1ull << UPF_USAGE_BYTE_BITS) + length) << 1;
	u64 old = tp_fetch_add(&usage->word[direction], add);

	if (tp_unlikely((old ^ (old + add)) >> UPF_REBASE_SHIFT))
		upf_rebase(ctx, (u64)index << 1 | direction);
	return !(old & UPF_USAGE_SEALED);
}

/* Raises the event of one of the rule's URRs, if it is due. */
tp_inline int upf_report_one_body(struct tp_ctx *ctx, u64 nth)
{
	const struct upf_rule *rule = upf_rule(ctx);
	u32 index = upf_nth_usage(ctx, nth);
	struct upf_usage *usage = upf_usages_at(ctx, index);
	const struct upf_usage_rest *rest = upf_usage_rests_at(ctx, index);
	const struct upf_session *session = rule ? upf_sessions_at(ctx, rule->session) : NULL;
	u64 watch;

	if (!usage || !rest || !session)
		return 0;
	/* Before the marks, so that the old ones cannot use up the event of a new watch. */
	watch = tp_load_ordered(&usage->watch);
	if (!(watch & 1) || !upf_reached(usage, &rest->report, 0) ||
	    tp_cas(&usage->watch, watch, watch - 1) != watch)
		return 0;
	tp_scratch(ctx)->note =
		(struct upf_note){ .subject = session->seid, .kind = UPF_NOTE_USAGE };
	if (upf_send_note(ctx, 0) != true)
		tp_cas(&usage->watch, watch - 1, watch);
	return 0;
}
TP_COLD(upf_report_one, upf_report_one_body);

tp_inline void upf_report(struct tp_ctx *ctx, const struct upf_rule *rule)
{
#pragma nounroll
	for (u64 i = 0; i < UPF_MAX_URRS && i < tp_load(&rule->urrs); i++)
		upf_report_one(ctx, i);
}

/*
 * Counts the packet in the rule's URRs. Gives 0 if the session has ended: the first URR decides, so
 * that a packet is not both counted and dropped.
 */
tp_inline int upf_count_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_scratch *s = tp_scratch(ctx);

	if (!rule)
		return false;
	s->cursor = 0;
	tp_barrier();
#pragma nounroll
	for (u64 i = 0; i < UPF_MAX_URRS && i < tp_load(&rule->urrs); i++) {
		u32 index = upf_nth_usage(ctx, i);
		struct upf_usage *usage = upf_usages_at(ctx, index);

		if (!usage || rule->urrs_inactive >> i & 1)
			continue;
		if (!upf_count_one(ctx, usage, index, rule->flags & UPF_DOWNLINK,
				   upf_payload_length(ctx)) &&
		    !s->cursor)
			return false;
		s->cursor++;
		tp_barrier();
	}
	if (s->near_mark)
		upf_report(ctx, rule);
	return true;
}
TP_COLD(upf_count, upf_count_body);

tp_inline int upf_count_drop_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);

#pragma nounroll
	for (u64 i = 0; rule && i < UPF_MAX_URRS && i < tp_load(&rule->urrs); i++) {
		struct upf_drops *drops = upf_drops_at(ctx, upf_nth_usage(ctx, i));
		u32 direction = rule->flags & UPF_DOWNLINK;

		if (!drops || !((rule->urrs_before_qos & ~rule->urrs_inactive) >> i & 1))
			continue;
		tp_add(&drops->bytes[direction], (u64)upf_payload_length(ctx));
		tp_add(&drops->packets[direction], 1ull);
	}
	return 0;
}
TP_COLD(upf_count_drop, upf_count_drop_body);

/* Drops a packet for a QER's sake. Some URRs count those too. */
tp_inline enum tp_verdict upf_drop_for_qos(struct tp_ctx *ctx, const struct upf_rule *rule,
					   u32 reason)
{
	if (rule->urrs_before_qos)
		upf_count_drop(ctx, 0);
	return tp_drop(ctx, reason);
}

tp_inline bool upf_is_near(const struct upf_usage *usage, u32 length)
{
	return tp_load(&usage->watch) && upf_reached(usage, &usage->nearest, length);
}

/* Gives 1 if a URR of the rule has stopped its traffic, and sets `near_mark`. */
tp_inline int upf_is_stopped_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_scratch *s = tp_scratch(ctx);

	s->near_mark = false;
#pragma nounroll
	for (u64 i = 0; rule && i < UPF_MAX_URRS && i < tp_load(&rule->urrs); i++) {
		u32 index = upf_nth_usage(ctx, i);
		const struct upf_usage *usage = upf_usages_at(ctx, index);
		const struct upf_usage_rest *rest = upf_usage_rests_at(ctx, index);

		if (!usage || !rest || !upf_is_near(usage, upf_payload_length(ctx)))
			continue;
		s->near_mark = true;
		if (upf_reached(usage, &rest->stop, 0)) {
			upf_report(ctx, rule);
			return true;
		}
	}
	return false;
}
TP_COLD(upf_is_stopped, upf_is_stopped_body);

/* Gives 1 if the packet is within all of the rule's bit rates. If not, it has paid none. */
tp_inline int upf_police_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	const struct upf_slow_request *request = upf_slow_request_of(ctx);
	u32 length = upf_payload_length(ctx);
	struct upf_bucket *bucket;
	u64 now, paid;

	if (!rule || !rule->qers || (request && request->policed))
		return true;
	now = tp_now_ns(ctx) << UPF_TICK_BITS;
#pragma nounroll
	for (paid = 0; paid < UPF_MAX_QERS; paid++) {
		if (paid >= tp_load(&rule->qers))
			return true;
		bucket = upf_nth_bucket(ctx, paid);
		if (bucket && !upf_pay(bucket, now, tp_settings(ctx)->burst, length))
			break;
	}
	if (paid == UPF_MAX_QERS)
		return true;
#pragma nounroll
	for (u64 i = 0; i < paid; i++) {
		bucket = upf_nth_bucket(ctx, i);
		if (bucket)
			tp_add(&bucket->due, -upf_cost(bucket, length));
	}
	return false;
}
TP_COLD(upf_police, upf_police_body);

/* Applies any QERs and URRs. TP_NEXT if the packet has passed them, and is counted. */
tp_inline int upf_admit_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);

	if (!rule || upf_is_stopped(ctx, 0))
		return tp_drop(ctx, NO_QUOTA);
	if (rule->action == UPF_GATE_CLOSED)
		return upf_drop_for_qos(ctx, rule, GATE_CLOSED);
	if (upf_police(ctx, 0) != true)
		return upf_drop_for_qos(ctx, rule, TOO_FAST);
	return upf_count(ctx, 0) == true ? TP_NEXT : tp_drop(ctx, NO_SESSION);
}
TP_COLD(upf_admit, upf_admit_body);
