/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Long prefix lists end at a cache line of up to four prefixes with their counters. The top bits of
 * an address name its line, so that a packet waits for memory once. For the prefixes that have found
 * no room there, the trie leads to one.
 */
#pragma once

TP_ARRAY(fw_lines, struct fw_line);

tp_inline bool fw_is_line(u32 value)
{
	return (value & (FW_RANKED | FW_LINE)) == FW_LINE;
}

/* 1 or 0, without a branch, which would be mispredicted just after the miss. */
tp_inline u64 fw_is_nonzero(u64 bits)
{
	u64 either = bits | -bits;

	tp_opaque(either);
	return either >> 63;
}

/* The number of the line's entries before the first that holds the address. */
tp_inline u64 fw_place_in_line(const struct fw_line *line, const struct fw_line *wide,
			       const struct tp_addr *address)
{
	u64 high = __builtin_bswap64(address->word[0]), place = 0, missed = 1;

#pragma unroll
	for (u32 i = 0; i < FW_LINE_PREFIXES; i++) {
		const struct fw_listed *entry = &line->entry[i];
		u64 differs;

		if (wide) {
			const struct tp_addr *prefix = &wide->prefix[i];
			u64 low = __builtin_bswap64(address->word[1]);

			differs = ((high ^ prefix->word[0]) >> entry->host_bits[0] % 64) *
					  entry->is_compared[0] |
				  ((low ^ prefix->word[1]) >> entry->host_bits[1] % 64) *
					  entry->is_compared[1];
		} else {
			differs = (high >> 32 ^ entry->address) >>
				  (entry->rule >> FW_HOST_BITS_SHIFT);
		}
		missed &= fw_is_nonzero(differs);
		place += missed;
	}
	return place;
}

/* Gives a verdict, 0 or FW_CROWDED. A verdict below `best` becomes the scratch's `listed`. */
tp_inline u32 fw_search_line(struct tp_ctx *ctx, u32 number, const struct tp_addr *address,
			     bool ipv6, u32 best)
{
	const struct fw_line *line = fw_lines_at(ctx, number);
	const struct fw_line *wide = ipv6 ? fw_lines_at(ctx, number + 1) : NULL;
	u64 place, rule;
	u32 verdict;

	if (tp_unlikely(!line || (ipv6 && !wide)))
		return 0;
	place = fw_place_in_line(line, wide, address);
	tp_opaque(place);
	rule = line->entry[place % FW_LINE_PREFIXES].rule & (place / FW_LINE_PREFIXES - 1);
	rule %= 1 << FW_HOST_BITS_SHIFT;
	verdict = rule % FW_AROUND;
	if (verdict > FW_CROWDED && verdict < best)
		tp_scratch(ctx)->listed = rule << 32 | (number * FW_LINE_PREFIXES + place);
	return verdict;
}

tp_inline u32 fw_direct_line(const struct fw_direct *direct, const struct tp_addr *address)
{
	return direct->first + (tp_be32(address->word[0]) >> (32 - direct->bits) % 32);
}

/* 0 if the filter rules the address out. */
tp_inline u32 fw_hashed_line(struct tp_ctx *ctx, const struct fw_hashed *hashed,
			     const struct tp_addr *address)
{
	u64 high = __builtin_bswap64(address->word[0]);
	u64 bit = tp_hash_range((high >> 32) * FW_SLOT_MIXER, FW_FILTER_LINES * 512);
	const struct fw_line *line =
		hashed->pairs ? fw_lines_at(ctx, hashed->first + bit / 512) : NULL;

	tp_opaque(bit);
	if (!line || !(line->filter[bit / 64 % 8] >> bit % 64 & 1))
		return 0;
	high &= hashed->mask;
	return hashed->first + FW_FILTER_LINES +
	       2 * tp_hash_range((high ^ high >> 32) * FW_SLOT_MIXER, hashed->pairs);
}

/* After a search that gave `verdict`: whether its counter is in a line. */
tp_inline bool fw_is_listed(struct tp_ctx *ctx, u32 verdict)
{
	return tp_settings(ctx)->has_lines && tp_scratch(ctx)->listed >> 32 == verdict;
}

tp_inline u64 *fw_listed_counter(struct tp_ctx *ctx)
{
	const u64 *listed = &tp_scratch(ctx)->listed;
	struct fw_line *line = fw_lines_at(ctx, (u32)*listed / FW_LINE_PREFIXES);

	return line ? &line->entry[tp_load(listed) % FW_LINE_PREFIXES].hits : NULL;
}

tp_inline void fw_prefetch_line(struct tp_ctx *ctx, u32 number)
{
	tp_prefetch(fw_lines_at(ctx, number));
	if (tp_flow(ctx)->family == 6)
		tp_prefetch(fw_lines_at(ctx, number + 1));
}
