/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The packet that an ICMP error quotes. */
#pragma once

#include "parse.h"

/* False unless the packet is an error, on its way to the sender of the packet in `quoted`. */
tp_inline bool tp_parse_quote(struct tp_ctx *ctx, struct tp_headers *quoted)
{
	const struct tp_headers *headers = tp_headers(ctx);

	if (!tp_is_icmp_error(&headers->flow) || headers->flags & TP_LATER_FRAGMENT ||
	    tp_parse_ip(ctx, quoted, headers->flow.family, headers->l4 + sizeof(struct tp_icmp),
			TP_NO_LIMIT))
		return false;
	tp_barrier();
	return quoted->flow.family && quoted->l4 + sizeof(struct tp_udp) <= headers->end &&
	       tp_addr_equal(&quoted->flow.src, &headers->flow.dst);
}
