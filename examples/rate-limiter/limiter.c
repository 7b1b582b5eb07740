/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Lets each source send `rate` packets a second, and `burst` at once. An IPv6 source is a /64. */
#include <twinpath/function.h>
#include <twinpath/shared.h>

struct settings {
	u32 rate, burst;
};
TP_SETTINGS(struct settings);
TP_DEFAULTS(.rate = 1000, .burst = 100);
TP_RANGE(rate, 1, 10000000);
TP_RANGE(burst, 1, 10000000);

enum { TOO_FAST, TABLE_FULL };
TP_COUNTERS([TOO_FAST] = TP_DROPS("too_fast"), [TABLE_FULL] = TP_DROPS("table_full"));

/* Each packet puts its source in debt for 1/rate of a second. This is when the debt is paid. */
struct debt {
	u64 paid_ns;
};
TP_SHARED_TABLE(sources, struct tp_ip, struct debt, 100000);
TP_SCRATCH(struct tp_ip);

tp_inline void find(struct tp_ctx *ctx)
{
	*tp_scratch(ctx) = tp_ip_of(&tp_flow(ctx)->src, tp_flow(ctx)->family);
	if (tp_flow(ctx)->family == 6)
		tp_scratch(ctx)->word[1] = 0;
}

tp_inline void ahead(struct tp_ctx *ctx, u32 round)
{
	sources_prefetch(ctx, tp_scratch(ctx), round);
}

tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	u32 rate = tp_settings(ctx)->rate, burst = tp_settings(ctx)->burst;
	u64 price = 1000000000 / rate, now = tp_now_ns(ctx);

	if (!tp_flow(ctx)->family)
		return TP_NEXT;
	struct debt *debt = sources_hold(ctx, tp_scratch(ctx), burst / rate + 10);
	if (!debt)
		return tp_drop(ctx, TABLE_FULL);
	/* Other CPUs may be charging the same source. Of those that read one value, one wins. */
	for (u32 tries = 0; tries < 16; tries++) {
		u64 old = tp_load(&debt->paid_ns), new = (old > now ? old : now) + price;

		/* The clock stands still for up to 10 ms, in which more packets fall due. */
		if (new - now > burst * price + 10000000)
			break;
		if (tp_cas(&debt->paid_ns, old, new) == old)
			return TP_NEXT;
	}
	return tp_drop(ctx, TOO_FAST);
}

TP_FUNCTION(.find = find, .ahead = ahead, .rounds = 2, .act = act);
