/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the parts of upf.c share: arrays, counters, a packet's scratch, and the index. */
#pragma once

#include <twinpath/punt.h>
#include <twinpath/trie.h>

#include "core/host_conntrack.h"
#include "core/ingress.h"
#include "upf_layout.h"

enum upf_counter {
	MALFORMED,
	UNKNOWN_EXTENSION,
	UNKNOWN_TEID,
	BAD_PAYLOAD,
	WRONG_PORT,
	NO_SESSION,
	NO_RULE,
	FORGED_SOURCE,
	FORBIDDEN,
	FAR_DROPS,
	GATE_CLOSED,
	TOO_FAST,
	NO_QUOTA,
	BUFFER_FULL,
	NO_ROOM,
	PUNTED,
};

TP_COUNTERS([MALFORMED] = TP_DROPS("malformed_gtpu"),
	    [UNKNOWN_EXTENSION] = TP_DROPS("unknown_extension"),
	    [UNKNOWN_TEID] = TP_DROPS("unknown_teid"), [BAD_PAYLOAD] = TP_DROPS("bad_inner_packet"),
	    [WRONG_PORT] = TP_DROPS("wrong_interface"), [NO_SESSION] = TP_DROPS("no_session"),
	    [NO_RULE] = TP_DROPS("no_rule"), [FORGED_SOURCE] = TP_DROPS("forged_source"),
	    [FORBIDDEN] = TP_DROPS("forbidden_destination"), [FAR_DROPS] = TP_DROPS("far_drop"),
	    [GATE_CLOSED] = TP_DROPS("gate_closed"), [TOO_FAST] = TP_DROPS("rate_exceeded"),
	    [NO_QUOTA] = TP_DROPS("quota_exhausted"), [BUFFER_FULL] = TP_DROPS("buffer_full"),
	    [NO_ROOM] = TP_DROPS("no_room"), [PUNTED] = TP_COUNTS("to_slow_path"));

#define UPF_NO_QFI 0xff

struct upf_scratch {
	/* All that the usual packet needs comes first, in the cache line of its headers. */
	u64 key;
	u32 space; /* enum upf_space */
	u32 bucket;
	u32 rule;
	/* tp_follow_fragment() overwrites the scratch up to the end of this. */
	u8 for_fragments[sizeof(struct tp_insert)];
	/* Offsets in the frame. Without a tunnel, the payload is the IP packet. */
	u32 outer;
	u32 outer_end;
	u32 gtpu;
	u32 payload;
	u32 end;
	u32 qfi; /* of the container that it came with */
	u32 pdcp_type; /* of the extension header with its PDCP number, or zero */
	u32 pdcp_at;
	u32 near_mark; /* a URR may reach a mark with this packet */
	u32 cursor; /* a loop's, where the verifier does not tell its values apart */
	u32 next_type;
	u32 sender; /* what tp_keep_sender() gave */
	u64 has_looped; /* it has come out of a tunnel from this UPF to itself */
	union {
		struct upf_note note;
		u64 note_words[2];
	};
};

TP_SCRATCH(struct upf_scratch);
TP_SETTINGS(struct upf_settings);
TP_PUNT_RING(tp_punt);
TP_ARRAY(upf_index, struct upf_heads);
TP_ARRAY(upf_hints, struct upf_hint);
TP_ARRAY(upf_rules, struct upf_rule);
TP_ARRAY(upf_rule_rests, struct upf_rule_rest);
TP_ARRAY(upf_filters, struct upf_filter);
TP_ARRAY(upf_sessions, struct upf_session);
TP_ARRAY(upf_buckets, struct upf_bucket);
TP_ARRAY(upf_usages, struct upf_usage);
TP_ARRAY(upf_usage_rests, struct upf_usage_rest);
TP_ARRAY(upf_drops, struct upf_drops);
TP_ARRAY(upf_networks, struct upf_network);
/* From a subscriber's address to its network's number, plus one. */
TP_ARRAY(upf_pools, struct tp_trie_slot);
/* From a destination to its enum upf_limit. */
TP_ARRAY(upf_limits, struct tp_trie_slot);
TP_ARRAY(upf_suspects, u64);
/* Each CPU slot's next IPv4 identification. */
TP_ARRAY(upf_ids, struct upf_word);
/* When the slow path may next be told of a packet that it should answer. */
TP_ARRAY(upf_complaints, struct upf_word);
TP_ARRAY(upf_slow_request, struct upf_slow_request);
/* Not zero while the host's rules must see the packets. It changes under traffic. */
TP_ARRAY(upf_aside, struct upf_word);

tp_inline bool upf_is_aside(struct tp_ctx *ctx)
{
	const struct upf_word *aside = upf_aside_at(ctx, 0);

	/* Of a connection that ends with FINs, the egress stage shows Linux the subscriber's. */
	return tp_unlikely(!aside || tp_load(&aside->value) || conntrack_must_see(ctx, TP_TCP_RST));
}

tp_inline bool upf_is_tunnelled(struct tp_ctx *ctx)
{
	return tp_scratch(ctx)->space == UPF_TEID;
}

/* The rule that is being tried, or has matched. */
tp_inline const struct upf_rule *upf_rule(struct tp_ctx *ctx)
{
	return upf_rules_at(ctx, tp_scratch(ctx)->rule);
}

tp_inline const struct upf_rule_rest *upf_rest(struct tp_ctx *ctx)
{
	return upf_rule_rests_at(ctx, tp_scratch(ctx)->rule);
}

/* NULL outside the slow path. */
tp_inline struct upf_slow_request *upf_slow_request_of(struct tp_ctx *ctx)
{
	return tp_unlikely(tp_settings(ctx)->is_slow_path) ? upf_slow_request_at(ctx, 0) : NULL;
}

/* These three have their twins in the control code's index.rs. */
tp_inline u32 upf_bucket_of(struct tp_ctx *ctx, u32 space, u64 key)
{
	const struct upf_settings *settings = tp_settings(ctx);
	u64 hash;

	hash = ((key >> UPF_RUN_BITS) + space * settings->seed[1]) * settings->seed[0];
	hash = (hash ^ hash >> 32) * settings->seed[1];
	return (1 << UPF_GUARD_BITS) + tp_hash_range(hash, settings->runs) +
	       key % (1 << UPF_RUN_BITS);
}

tp_inline u32 upf_guard_bucket_of(struct tp_ctx *ctx, u64 key)
{
	return key * tp_settings(ctx)->seed[0] >> (64 - UPF_GUARD_BITS);
}

/* The key of a guarded address or a peer. */
tp_inline u64 upf_address_key(struct tp_ctx *ctx, const struct tp_addr *address, u8 family)
{
	return address->word[0] + (address->word[1] + family) * tp_settings(ctx)->seed[1];
}

tp_inline u32 upf_head(struct tp_ctx *ctx, u32 bucket)
{
	const struct upf_heads *heads = upf_index_at(ctx, bucket / 2);

	return heads ? tp_load(&heads->rule[bucket % 2]) : 0;
}

/* A key's first rule, from the head of its bucket on. Each load depends on the one before. */
tp_inline u32 upf_follow(struct tp_ctx *ctx, u32 index, u32 space, u64 key)
{
	/* Counters are 64 bits wide: Linux 6.1 forgets the value of a narrower one that is spilled. */
#pragma nounroll
	for (u64 i = 0; i < UPF_MAX_CHAIN && index; i++) {
		const struct upf_rule *rule = upf_rules_at(ctx, index);

		if (!rule)
			break;
		if (tp_likely(rule->key == key && rule->space == space))
			return index;
		index = tp_load(&rule->chain);
	}
	return 0;
}

/* The first rule of the scratch's key. The user engine has worked it out ahead. */
tp_inline u32 upf_first_rule(struct tp_ctx *ctx)
{
	struct upf_scratch *s = tp_scratch(ctx);

	if (!TP_PREFETCHES)
		s->rule = upf_follow(ctx, upf_head(ctx, s->bucket), s->space, s->key);
	return s->rule;
}

tp_inline int upf_send_note_body(struct tp_ctx *ctx, u64 length)
{
	struct upf_scratch *s = tp_scratch(ctx);

	return tp_punt(ctx, &tp_punt_writer, s->note_words, s->outer, length);
}
/* Punts the scratch's note, with that many bytes of the packet as it came. Gives 1 if it could. */
TP_COLD(upf_send_note, upf_send_note_body);
