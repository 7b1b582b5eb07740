/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Reads the filter that src/address_filter.rs has built. */
#pragma once

#include "address_filter_layout.h"
#include "function.h"

/* `folded` is the XOR of an address's 32-bit words, which for IPv4 is the address. */
tp_inline bool tp_filter_may_hold(const struct tp_address_filter *filter, u32 folded)
{
	u64 hash = folded * TP_ADDRESS_FILTER_MIXER >> (64 - TP_ADDRESS_FILTER_ORDER - 12), word;

	tp_opaque(hash);
	word = filter->word[(hash >> 12) % (1 << TP_ADDRESS_FILTER_ORDER)];
	return word >> (hash >> 6) % 64 & word >> hash % 64 & 1;
}

tp_inline u32 tp_fold_address(const struct tp_addr *address)
{
	u64 both = address->word[0] ^ address->word[1];

	return both ^ both >> 32;
}
