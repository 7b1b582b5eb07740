/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The first rule that matches decides. Rules are in a hash table, two tries and some trees; each
 * gives its own first match, and is skipped if it has no rule before the best so far.
 */
#include <twinpath/trie.h>

#include "firewall_layout.h"
#include "conntrack/session_icmp.h"

/* It changes no flow, so at the head of a chain it can stay in XDP while the rest moves. */
#define TP_OFFLOADS

TP_SETTINGS(struct fw_settings);

#include "firewall_exact.h"
#include "firewall_trees.h"

enum {
	FW_BY_RULE,
	FW_BY_DEFAULT,
	FW_TRACKED,
	FW_NOT_TRACKED,
	FW_NOT_READ,
};

TP_COUNTERS([FW_BY_RULE] = TP_DROPS("rule"), [FW_BY_DEFAULT] = TP_DROPS("default"),
	    [FW_TRACKED] = TP_COUNTS("connections_tracked"),
	    [FW_NOT_TRACKED] = TP_COUNTS("connections_not_tracked"),
	    [FW_NOT_READ] = TP_DROPS("unreadable"));

TP_ARRAY(fw_hits, u64);
TP_ARRAY(fw_exact_hits, u64);
TP_ARRAY(fw_noticed, u64);

/* Most IPv4 walks in a large trie are a wide branch, then a narrow one or a guard, then a guard. */
#define FW_ROUNDS_IPV4 3
#define FW_ROUNDS 7

/* The first three are the work that the user engine has done ahead. */
struct fw_scratch {
	union {
		u64 hash;
		u64 listed; /* later: a verdict, above the entry of `fw_lines` that has it */
	};
	union {
		const u64 *pilot;
		void *entry;
	};
	struct tp_trie_walk walk[2];
	struct fw_key key;
	struct session_work session;
};

TP_SCRATCH(struct fw_scratch);

#include "firewall_state.h"

#include "firewall_added.h"
#include "firewall_spared.h"

tp_inline u64 *fw_counter(struct tp_ctx *ctx, u32 verdict)
{
	u32 row = tp_lane(ctx) * tp_settings(ctx)->hits_per_cpu;

	return fw_hits_at(ctx, row + (verdict >> FW_RANK_SHIFT));
}

#include "firewall_lists.h"

tp_inline u32 fw_search_trees_inline(struct tp_ctx *ctx, u32 best)
{
	struct fw_key *key = &tp_scratch(ctx)->key;

	if (tp_flow(ctx)->family == 4)
		return fw_search_forest(ctx, key, false, best);
	return fw_search_forest(ctx, key, true, best);
}

TP_COLD(fw_search_trees, fw_search_trees_inline);

#include "firewall_cache.h"

tp_inline u64 fw_hash(struct tp_ctx *ctx)
{
	return tp_hash_flow(&tp_settings(ctx)->seed, tp_flow(ctx));
}

tp_inline struct fw_tally *fw_search_exact(struct tp_ctx *ctx, bool ipv6)
{
	void *entry;

	if (!fw_exact_table(ctx, ipv6)->slots)
		return NULL;
	if (TP_PREFETCHES) {
		entry = tp_scratch(ctx)->entry;
	} else {
		u64 hash = fw_hash(ctx);

		entry = fw_exact_entry(ctx, ipv6, hash, fw_pilot(ctx, ipv6, hash));
	}
	return ipv6 ? fw_exact_match6(entry, tp_flow(ctx)) : fw_exact_match4(entry, tp_flow(ctx));
}

tp_inline void fw_find_pilot(struct tp_ctx *ctx, bool ipv6)
{
	struct fw_scratch *scratch = tp_scratch(ctx);
	const u64 *pilot;
	u64 hash;

	if (!fw_exact_table(ctx, ipv6)->slots)
		return;
	hash = fw_hash(ctx);
	pilot = fw_pilot(ctx, ipv6, hash);
	scratch->hash = hash;
	scratch->pilot = pilot;
	tp_prefetch(pilot);
}

tp_inline void fw_find_entry(struct tp_ctx *ctx, bool ipv6)
{
	struct fw_scratch *scratch = tp_scratch(ctx);

	if (!fw_exact_table(ctx, ipv6)->slots)
		return;
	scratch->entry = fw_exact_entry(ctx, ipv6, scratch->hash, scratch->pilot);
	tp_prefetch(scratch->entry ?: scratch);
}

tp_inline void fw_find(struct tp_ctx *ctx)
{
	if (!TP_PREFETCHES)
		return;
	if (tp_likely(tp_flow(ctx)->family == 4))
		fw_find_pilot(ctx, false);
	else
		fw_find_pilot(ctx, true);
	fw_list_find(ctx, fw_list(ctx, false));
	fw_list_find(ctx, fw_list(ctx, true));
	if (tp_unlikely(tp_settings(ctx)->tracking))
		fw_prepare_connection(ctx);
}

tp_inline void fw_ahead(struct tp_ctx *ctx, u32 round)
{
	if (!round && tp_likely(tp_flow(ctx)->family == 4))
		fw_find_entry(ctx, false);
	else if (!round)
		fw_find_entry(ctx, true);
	fw_list_ahead(ctx, fw_list(ctx, false), round);
	fw_list_ahead(ctx, fw_list(ctx, true), round);
	if (!round && tp_unlikely(tp_settings(ctx)->tracking))
		session_prefetch(ctx, &fw_connections);
	if (round < 2 && fw_has_many_added(ctx))
		fw_added_ahead(ctx, round);
}

tp_inline bool fw_needs_round(struct tp_ctx *ctx, u32 round)
{
	const struct fw_settings *settings = tp_settings(ctx);

	if (round < 2 && fw_has_many_added(ctx))
		return true;
	/* The batch's first packet stands for all. */
	if (round >= FW_ROUNDS_IPV4 && (!settings->has_long_lists || tp_flow(ctx)->family != 6))
		return false;
	return (!round &&
		(settings->exact4.slots || settings->exact6.slots || settings->tracking)) ||
	       settings->best_source != FW_NO_MATCH || settings->best_destination != FW_NO_MATCH;
}

tp_inline enum tp_verdict fw_default(struct tp_ctx *ctx, enum fw_content content)
{
	if (!tp_settings(ctx)->default_drops || fw_is_spared(ctx, content))
		return TP_NEXT;
	return tp_drop(ctx, FW_BY_DEFAULT);
}

tp_inline enum tp_verdict fw_obey(struct tp_ctx *ctx, u32 verdict)
{
	return verdict & FW_DROPS ? tp_drop(ctx, FW_BY_RULE) : TP_NEXT;
}

tp_inline u32 fw_search_ranked(struct tp_ctx *ctx, u32 best)
{
	if (tp_settings(ctx)->has_lines)
		tp_scratch(ctx)->listed = 0;
	best = fw_search_list(ctx, false, best);
	best = fw_search_list(ctx, true, best);
	return tp_settings(ctx)->best_tree < best ? fw_search_trees_cached(ctx, best) : best;
}

/* Whether the user engine should tell the control code of a rule that has had so many hits. */
tp_inline bool fw_is_due(u32 verdict, u64 hits)
{
	return tp_unlikely(hits % FW_NOTICE_EVERY == FW_NOTICE_EVERY - 1) && verdict & FW_DROPS;
}

/* The busier a rule, the likelier it is to be the last one in its slot. */
tp_inline void fw_notice(struct tp_ctx *ctx, enum fw_structure structure, u64 place)
{
	u64 spot = place << FW_SPOT_SHIFT | structure;
	u64 *slot = fw_noticed_at(ctx, tp_hash_range(spot * 0x9e3779b97f4a7c15, FW_NOTICED_SLOTS));

	if (slot && tp_load(slot) != spot)
		tp_store(slot, spot);
}

tp_inline void fw_count_ranked(struct tp_ctx *ctx, u32 verdict, u64 *hits)
{
	if (tp_unlikely(!hits))
		return;
	if (TP_PREFETCHES && fw_is_due(verdict, tp_load(hits)))
		fw_notice(ctx, FW_IN_RANKED, verdict >> FW_RANK_SHIFT);
	if (tp_settings(ctx)->hits_per_cpu)
		tp_store(hits, *hits + 1);
	else
		tp_add(hits, 1);
}

tp_inline enum tp_verdict fw_obey_exact(struct tp_ctx *ctx, struct fw_tally *exact)
{
	u32 verdict = exact->verdict, row = tp_settings(ctx)->exact_hits_per_cpu;
	u64 *hits = row ? fw_exact_hits_at(ctx, tp_lane(ctx) * row + exact->hits) : &exact->hits;

	if (tp_unlikely(!hits))
		return fw_obey(ctx, verdict);
	if (TP_PREFETCHES && fw_is_due(verdict, tp_load(hits))) {
		void *entry = tp_scratch(ctx)->entry;

		if (tp_flow(ctx)->family == 4)
			fw_notice(ctx, FW_IN_EXACT4,
				  (struct fw_exact4 *)entry - fw_exact4_at(ctx, 0));
		else
			fw_notice(ctx, FW_IN_EXACT6,
				  (struct fw_exact6 *)entry - fw_exact6_at(ctx, 0));
	}
	if (row)
		tp_store(hits, *hits + 1);
	else
		tp_add(hits, 1);
	return fw_obey(ctx, verdict);
}

/* `best` is what fw_search_ranked() gave. A packet that `is_inner` has no stack left for lines. */
tp_inline enum tp_verdict fw_decide(struct tp_ctx *ctx, struct fw_tally *exact, u32 to_beat,
				    u32 best, enum fw_content content, bool is_inner)
{
	if (best < to_beat) {
		fw_count_ranked(ctx, best,
				!is_inner && fw_is_listed(ctx, best) ? fw_listed_counter(ctx)
								     : fw_counter(ctx, best));
		return fw_obey(ctx, best);
	}
	return exact ? fw_obey_exact(ctx, exact) : fw_default(ctx, content);
}

/* Twice in line, it would take half of the verifier's budget on Linux 6.1. */
TP_COLD(fw_search_apart, fw_search_ranked);

tp_inline u32 fw_search_before(struct tp_ctx *ctx, u32 best)
{
	return tp_settings(ctx)->best_ranked < best ? (u32)fw_search_apart(ctx, best) : best;
}

/* A packet that an earlier rule drops is spared the lookup, and one that hits the later rules. */
tp_inline enum tp_verdict fw_act_with_state(struct tp_ctx *ctx, struct fw_tally *exact, u32 to_beat,
					    enum fw_content content, bool is_inner)
{
	u32 established = tp_settings(ctx)->established;
	u32 best = fw_search_before(ctx, established < to_beat ? established : to_beat);
	enum tp_verdict verdict;

	if (established != FW_NO_MATCH && best == established) {
		if (fw_is_established(ctx, is_inner)) {
			fw_count_ranked(ctx, established, fw_counter(ctx, established));
			return TP_NEXT;
		}
		best = fw_search_before(ctx, to_beat);
	}
	/* What is merely spared begins no connection. */
	if (tp_settings(ctx)->default_drops && best == FW_NO_MATCH)
		return fw_default(ctx, content);
	verdict = fw_decide(ctx, exact, to_beat, best, content, is_inner);
	if (verdict == TP_NEXT && tp_settings(ctx)->tracking == FW_OPENS)
		fw_track(ctx, false);
	return verdict;
}

/* The IP packet that fw_unwrap() has found. Nothing has been done ahead for it. */
tp_inline enum tp_verdict fw_judge_inner(struct tp_ctx *ctx, enum fw_content content)
{
	enum tp_verdict added;
	struct fw_tally *exact;
	u32 to_beat;

	if (TP_PREFETCHES) {
		fw_find(ctx);
		fw_ahead(ctx, 0);
	}
	if (fw_added_decide(ctx, &added))
		return added;
	exact = tp_flow(ctx)->family == 4 ? fw_search_exact(ctx, false)
					  : fw_search_exact(ctx, true);
	to_beat = exact ? exact->verdict : FW_NO_MATCH;
	if (tp_settings(ctx)->tracking)
		return fw_act_with_state(ctx, exact, to_beat, content, true);
	return fw_decide(ctx, exact, to_beat, fw_search_before(ctx, to_beat), content, true);
}

tp_inline int fw_act_inside_body(struct tp_ctx *ctx, u64 unused)
{
	const struct fw_settings *settings = tp_settings(ctx);
	u64 outer = fw_outer_of(tp_headers(ctx));
	enum fw_content content = fw_unwrap(ctx);
	enum tp_verdict verdict = TP_NEXT;

	tp_barrier();
	if (content < FW_NO_TRAFFIC)
		verdict = fw_judge_inner(ctx, content);
	else if ((content == FW_UNREADABLE && settings->drops_unreadable) ||
		 (content == FW_HIDES_PORTS && (settings->drops_any || fw_has_added(ctx))))
		verdict = tp_drop(ctx, FW_NOT_READ);
	fw_rewrap(tp_headers(ctx), outer);
	return verdict;
}
TP_COLD(fw_act_inside, fw_act_inside_body);

tp_inline enum tp_verdict fw_act(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);
	enum tp_verdict added;
	struct fw_tally *exact;
	u32 to_beat;

	if (fw_added_decide(ctx, &added))
		return added;
	if (flow->family == 4)
		exact = fw_search_exact(ctx, false);
	else if (flow->word)
		exact = fw_search_exact(ctx, true);
	else
		return fw_act_inside(ctx, 0) == TP_NEXT ? TP_NEXT : TP_DROP;

	to_beat = exact ? exact->verdict : FW_NO_MATCH;
	if (tp_unlikely(tp_settings(ctx)->tracking))
		return fw_act_with_state(ctx, exact, to_beat, FW_BARE_IP, false);
	if (tp_settings(ctx)->best_ranked == FW_NO_MATCH)
		return fw_decide(ctx, exact, to_beat, to_beat, FW_BARE_IP, false);
	return fw_decide(ctx, exact, to_beat, fw_search_ranked(ctx, to_beat), FW_BARE_IP, false);
}

tp_inline int fw_track_inside_body(struct tp_ctx *ctx, u64 is_from_host)
{
	u64 outer = fw_outer_of(tp_headers(ctx));

	if (fw_unwrap(ctx) < FW_NO_TRAFFIC)
		fw_track(ctx, is_from_host);
	fw_rewrap(tp_headers(ctx), outer);
	return 0;
}
TP_COLD(fw_track_inside, fw_track_inside_body);

/* The rules are for what arrives. All that Linux sends may be answered, but what it has
 * forwarded in the fast path's place is tracked by its chain alone, as it would be there. */
tp_inline enum tp_verdict fw_outbound(struct tp_ctx *ctx)
{
	bool is_from_host = !(tp_headers(ctx)->flags & TP_FORWARDED);

	if (!tp_settings(ctx)->tracking || tp_headers(ctx)->flags & TP_DEFERRED)
		return TP_NEXT;
	if (tp_likely(tp_flow(ctx)->family))
		fw_track(ctx, is_from_host);
	else
		fw_track_inside(ctx, is_from_host);
	return TP_NEXT;
}

TP_FUNCTION(.find = fw_find, .ahead = fw_ahead, .rounds = FW_ROUNDS, .needs_round = fw_needs_round,
	    .act = fw_act, .outbound = fw_outbound);
