/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Exact 5-tuples, under a perfect hash. A flow's hash selects a pilot, and the two together select
 * the only slot that the flow can be in. The pilot also has two bits set for each of its flows,
 * which turns away all but a few percent of the others before a slot is read.
 */
#pragma once

TP_ARRAY(fw_pilots4, u64);
TP_ARRAY(fw_pilots6, u64);
TP_ARRAY(fw_exact4, struct fw_exact4);
TP_ARRAY(fw_exact6, struct fw_exact6);

tp_inline const struct fw_exact_table *fw_exact_table(struct tp_ctx *ctx, bool ipv6)
{
	return ipv6 ? &tp_settings(ctx)->exact6 : &tp_settings(ctx)->exact4;
}

tp_inline const u64 *fw_pilot(struct tp_ctx *ctx, bool ipv6, u64 hash)
{
	u32 index = tp_hash_range(hash, fw_exact_table(ctx, ipv6)->pilots);

	return ipv6 ? fw_pilots6_at(ctx, index) : fw_pilots4_at(ctx, index);
}

/* The entry that a flow with this hash and its pilot would be in, or NULL. */
tp_inline void *fw_exact_entry(struct tp_ctx *ctx, bool ipv6, u64 hash, const u64 *pilot)
{
	u32 slot;

	if (!pilot || !(*pilot >> hash % 64 & *pilot >> hash / 64 % 64 & 1))
		return NULL;
	slot = tp_hash_range((hash ^ *pilot) * FW_SLOT_MIXER, fw_exact_table(ctx, ipv6)->slots);
	return ipv6 ? (void *)fw_exact6_at(ctx, slot) : (void *)fw_exact4_at(ctx, slot);
}

tp_inline struct fw_tally *fw_exact_match4(struct fw_exact4 *entry, const struct tp_flow *flow)
{
	if (!entry || entry->word != flow->word || entry->src_be != (u32)flow->src.word[0] ||
	    entry->dst_be != (u32)flow->dst.word[0])
		return NULL;
	return &entry->tally;
}

tp_inline struct fw_tally *fw_exact_match6(struct fw_exact6 *entry, const struct tp_flow *flow)
{
	return entry && tp_flow_equal(&entry->flow, flow) ? &entry->tally : NULL;
}
