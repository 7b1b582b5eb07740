/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The Internet checksum (RFC 1071). A sum is the same in either byte order, so none is swapped. */
#pragma once

#include "function.h"

#define TP_SUM_BLOCK_WORDS 16
#define TP_SUM_MAX_BLOCKS 64

/*
 * Folds a sum of less than 2^48 into 16 bits. The factor times 65535 is -1 modulo 2^64, so the
 * product has the remainder in each quarter, less the quotient, which borrows only from zero.
 */
tp_inline u16 tp_fold(u64 sum)
{
	return sum * 0x0001000100010001 >> 48;
}

/* A macro, since clang unrolls a loop only if its count is known before inlining. */
#define tp_sum_words(data, count)                                                               \
	({                                                                                      \
		const struct tp_u32 *word_ = (const void *)(data);                              \
		u64 sum_ = 0;                                                                   \
		_Pragma("unroll") for (u32 i_ = 0; i_ < (count); i_++) sum_ += word_[i_].value; \
		sum_;                                                                           \
	})

tp_inline u64 tp_sum_u64(u64 word)
{
	return (u32)word + (word >> 32);
}

tp_inline u64 tp_sum_addr(const struct tp_addr *addr)
{
	return tp_sum_u64(addr->word[0]) + tp_sum_u64(addr->word[1]);
}

/* What a sum gains when one word is replaced by another. */
tp_inline u64 tp_sum_change(u32 old, u32 new)
{
	return (u64)(u32)~old + new;
}

/* The checksum of data whose sum gained `change`: RFC 1624, equation 3. */
tp_inline u16 tp_checksum_adjust(u16 checksum, u64 change)
{
	return ~tp_fold((u16)~checksum + change);
}

tp_inline u64 tp_sum_pseudo_header(const struct tp_flow *flow, u16 length)
{
	u64 sum = tp_be16(flow->protocol) + tp_be16(length);

	if (flow->family == 4)
		return sum + flow->src.word[0] + flow->dst.word[0];
	return sum + tp_sum_addr(&flow->src) + tp_sum_addr(&flow->dst);
}

/* Where a TCP or UDP packet keeps its checksum. */
tp_inline u32 tp_checksum_offset(const struct tp_headers *headers)
{
	return headers->l4 + (headers->flow.protocol == TP_TCP ? offsetof(struct tp_tcp, checksum)
							       : offsetof(struct tp_udp, checksum));
}

tp_inline int tp_sum_span_body(struct tp_ctx *ctx, u64 span)
{
	const u32 block = TP_SUM_BLOCK_WORDS * 4;
	u32 offset = (u16)span, length = (u16)(span >> 16);
	u32 blocks = length / block, pairs = length % block / 2;
	u32 tail = offset + blocks * block, last = offset + length - 1;
	u64 sum = 0;

	if (blocks > TP_SUM_MAX_BLOCKS)
		return -1;
	if (length & 1) {
		const u8 *byte = tp_data(ctx, last, 1);

		if (!byte)
			return -1;
		sum = *byte;
	}
	/* Each loop hides its count, or the verifier would try the next for each value of it. */
#pragma nounroll
	for (u32 i = 0; i < TP_SUM_MAX_BLOCKS && i < tp_load(&blocks); i++) {
		const void *data = tp_data(ctx, offset + i * block, block);

		if (!data)
			return -1;
		sum += tp_sum_words(data, TP_SUM_BLOCK_WORDS);
	}
#pragma nounroll
	for (u32 i = 0; i < block / 2 && i < tp_load(&pairs); i++) {
		const struct tp_u16 *pair = tp_data(ctx, tail + i * 2, 2);

		if (!pair)
			return -1;
		sum += pair->value;
	}
	return tp_fold(sum);
}
TP_COLD(tp_sum_span, tp_sum_span_body);

/* The folded sum of up to 4096 bytes of the frame, or -1 if they are not all there. */
tp_inline int tp_sum_bytes(struct tp_ctx *ctx, u16 offset, u16 length)
{
	return tp_sum_span(ctx, offset | (u64)length << 16);
}

/* Does what the sender left to a NIC. */
tp_inline int tp_complete_checksum_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	int sum = tp_sum_bytes(ctx, headers->l4, headers->end - headers->l4);
	struct tp_u16 *checksum = tp_data(ctx, tp_checksum_offset(headers), sizeof(*checksum));

	if (sum >= 0 && checksum)
		checksum->value = sum == 0xffff && headers->flow.protocol == TP_UDP ? 0xffff : ~sum;
	return 0;
}
TP_COLD(tp_complete_checksum, tp_complete_checksum_body);

/* For a function that is about to move or cut the packet that the headers describe. */
tp_inline void tp_finish_checksum(struct tp_ctx *ctx)
{
	if (tp_unlikely(tp_headers(ctx)->flags & TP_PARTIAL_CHECKSUM)) {
		tp_complete_checksum(ctx, 0);
		tp_headers(ctx)->flags &= ~TP_PARTIAL_CHECKSUM;
	}
}
