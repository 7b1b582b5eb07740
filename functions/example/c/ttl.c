/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Drops the IPv4 packets that have come from too far away. */
#include <twinpath/function.h>

#include "ttl_layout.h"

enum {
	TOO_LOW
};

TP_SETTINGS(struct ttl_settings);
TP_COUNTERS([TOO_LOW] = TP_DROPS("too_low"));

tp_inline enum tp_verdict ttl_act(struct tp_ctx *ctx)
{
	const struct tp_ipv4 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

	if (tp_flow(ctx)->family == 4 && ip && ip->ttl < tp_settings(ctx)->least)
		return tp_drop(ctx, TOO_LOW);
	return TP_NEXT;
}

TP_FUNCTION(.act = ttl_act);
