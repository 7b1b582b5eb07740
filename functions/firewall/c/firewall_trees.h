/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Rules as boxes in decision trees. A branch may ignore any bits, as a leaf tests them all. */
#pragma once

TP_ARRAY(fw_cells, struct fw_cell);
TP_ARRAY(fw_boxes4, struct fw_box4);
TP_ARRAY(fw_boxes6, struct fw_box6);

#define FW_BORROWS                                                                    \
	((1ull << FW_LANE_DPORT | 1ull << FW_LANE_PROTOCOL | 1ull << FW_LANE_HEADER | \
	  1ull << FW_LANES_END) >>                                                    \
	 1)

#define FW_LANES_WORD 4

struct fw_key {
	u64 word[8]; /* five are used; with eight, a mask bounds the index */
};

tp_inline void fw_make_key(struct fw_key *key, const struct tp_flow *flow, bool ipv6)
{
	u32 ports = tp_be32(flow->word);
	u64 header = flow->known;

	if (flow->protocol == tp_icmp_protocol(ipv6 ? 6 : 4))
		header *= FW_HEADER_ICMP;
	key->word[0] = __builtin_bswap64(flow->src.word[0]);
	key->word[2] = __builtin_bswap64(flow->dst.word[0]);
	if (ipv6) {
		key->word[1] = __builtin_bswap64(flow->src.word[1]);
		key->word[3] = __builtin_bswap64(flow->dst.word[1]);
	}
	key->word[FW_LANES_WORD] = (u64)(ports >> 16 | flow->icmp_type) << FW_LANE_SPORT |
				   (u64)(u16)ports << FW_LANE_DPORT |
				   (u64)flow->protocol << FW_LANE_PROTOCOL |
				   header << FW_LANE_HEADER;
}

/* The ranges of a box that holds the key, or NULL. All its tests share one branch. */
tp_inline const struct fw_ranges *fw_match_box(struct tp_ctx *ctx, const struct fw_key *key,
					       bool ipv6, u32 index)
{
	const struct fw_ranges *ranges;
	u64 lanes, differs = 0;

	if (ipv6) {
		const struct fw_box6 *box = fw_boxes6_at(ctx, index);

		if (tp_unlikely(!box))
			return NULL;
#pragma unroll
		for (u32 i = 0; i < FW_LANES_WORD; i++)
			differs |= (key->word[i] ^ box->value[i]) & box->mask[i];
		ranges = &box->ranges;
	} else {
		const struct fw_box4 *box = fw_boxes4_at(ctx, index);

		if (tp_unlikely(!box))
			return NULL;
		differs = ((key->word[0] | key->word[2] >> 32) ^ box->value) & box->mask;
		ranges = &box->ranges;
	}
	lanes = key->word[FW_LANES_WORD];
	differs |= ((lanes - ranges->low) | (ranges->high - lanes)) & FW_BORROWS;
	return differs ? NULL : ranges;
}

tp_inline u32 fw_search_tree(struct tp_ctx *ctx, const struct fw_key *key, bool ipv6,
			     const struct fw_cell *cell)
{
#pragma nounroll
	for (u32 depth = 0; depth < FW_TREE_DEPTH && cell->mask; depth++) {
		u32 bits = key->word[cell->word % 8] >> cell->shift % 64;

		cell = fw_cells_at(ctx, cell->first + (bits & cell->mask));
		if (tp_unlikely(!cell))
			return FW_NO_MATCH;
	}
#pragma nounroll
	for (u32 i = 0; i < FW_LEAF_RULES && i < cell->shift; i++) {
		const struct fw_ranges *box = fw_match_box(ctx, key, ipv6, cell->first + i);

		if (box)
			return box->low >> FW_VERDICT_SHIFT << 16 | box->high >> FW_VERDICT_SHIFT;
	}
	return FW_NO_MATCH;
}

/* The lower of `best` and what the trees give. */
tp_inline u32 fw_search_forest(struct tp_ctx *ctx, struct fw_key *key, bool ipv6, u32 best)
{
	const struct fw_tree *trees = ipv6 ? tp_settings(ctx)->trees6 : tp_settings(ctx)->trees4;

	fw_make_key(key, tp_flow(ctx), ipv6);
#pragma nounroll
	for (u32 i = 0; i < FW_MAX_TREES && trees[i].best < best; i++) {
		u32 verdict = fw_search_tree(ctx, key, ipv6, &trees[i].root);

		best = verdict < best ? verdict : best;
	}
	return best;
}
