/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Making, comparing and hashing flows. */
#pragma once

#include "types.h"

/* tp_flow.word, from its parts. `ports_be` is the first four bytes of the transport header. */
tp_inline u64 tp_flow_word(u32 ports_be, u8 protocol, u8 family, u8 icmp_type, bool known)
{
	return ports_be | (u64)protocol << 32 | (u64)family << 40 | (u64)icmp_type << 48 |
	       (u64)known << 56;
}

tp_inline bool tp_addr_equal(const struct tp_addr *a, const struct tp_addr *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]));
}

tp_inline bool tp_flow_equal(const struct tp_flow *a, const struct tp_flow *b)
{
	return !((a->src.word[0] ^ b->src.word[0]) | (a->src.word[1] ^ b->src.word[1]) |
		 (a->dst.word[0] ^ b->dst.word[0]) | (a->dst.word[1] ^ b->dst.word[1]) |
		 (a->word ^ b->word));
}

/* The flow of the replies. */
tp_inline struct tp_flow tp_flow_reverse(const struct tp_flow *flow)
{
	u32 ports = flow->word;

	return (struct tp_flow){
		.src = flow->dst,
		.dst = flow->src,
		.word = (flow->word >> 32 << 32) | (u32)(ports << 16 | ports >> 16),
	};
}

tp_inline u64 tp_hash_word(const u64 *key, u64 word)
{
	return (key[0] + (u32)word) * (key[1] + (word >> 32));
}

tp_inline u64 tp_hash_spread(u64 hash)
{
	hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 32;
}

tp_inline u64 tp_hash_pair4(const u64 *key, const struct tp_flow *flow)
{
	return (key[2] + flow->src.word[0]) * (key[3] + flow->dst.word[0]);
}

/* tp_hash_flow() of a flow that is known to be IPv4. */
tp_inline u64 tp_hash_ipv4(const struct tp_seed *seed, const struct tp_flow *flow)
{
	return tp_hash_spread(tp_hash_word(seed->key, flow->word) + tp_hash_pair4(seed->key, flow));
}

/*
 * Pair-multiply hashing: one independent multiplication for eight bytes, none wider than BPF's 64
 * bits. It is universal, so a sender who does not know the seed cannot aim at a bucket. The last
 * round spreads the sum, whose low bits are weak, over the whole result.
 *
 * The balancer chooses backends by it, so a change here would move flows at an upgrade.
 */
tp_inline u64 tp_hash_flow(const struct tp_seed *seed, const struct tp_flow *flow)
{
	const u64 *key = seed->key;
	u64 hash = tp_hash_word(key, flow->word);

	if (flow->family == 4)
		hash += tp_hash_pair4(key, flow);
	else
		hash += tp_hash_word(key + 2, flow->src.word[0]) +
			tp_hash_word(key + 4, flow->src.word[1]) +
			tp_hash_word(key + 6, flow->dst.word[0]) +
			tp_hash_word(key + 8, flow->dst.word[1]);
	return tp_hash_spread(hash);
}

/* Maps the high half of a hash onto 0..count, with no division. */
tp_inline u32 tp_hash_range(u64 hash, u32 count)
{
	return (hash >> 32) * count >> 32;
}
