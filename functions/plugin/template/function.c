/* Drops the packets of the sources in the table `blocked`, and counts them there. */
#include <twinpath/function.h>
#include <twinpath/shared.h>

/* Each field is a key of this function's section in twinpath.toml. */
struct settings {
	bool enforce;
	u8 unused[7]; /* settings take whole words */
};
TP_SETTINGS(struct settings);
TP_DEFAULTS(.enforce = true);

/* `twinpath status` shows these. */
enum {
	BLOCKED,
	SEEN,
};
TP_COUNTERS([BLOCKED] = TP_DROPS("blocked"), [SEEN] = TP_COUNTS("seen"));

/* Both engines and `twinpath table` share it. */
struct tally {
	u64 packets;
};
TP_SHARED_TABLE(blocked, struct tp_ip, struct tally, 10000);

tp_inline struct tp_ip source(struct tp_ctx *ctx)
{
	return tp_ip_of(&tp_flow(ctx)->src, tp_flow(ctx)->family);
}

/* The user engine runs this over a whole batch first, so that its cache misses overlap. */
tp_inline void ahead(struct tp_ctx *ctx, u32 round)
{
	struct tp_ip key = source(ctx);

	blocked_prefetch(ctx, &key, round);
}

tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	struct tp_ip key = source(ctx);
	struct tally *tally;

	if (!tp_flow(ctx)->family) /* not IP */
		return TP_NEXT;
	tp_count(ctx, SEEN);
	tally = blocked_renew(ctx, &key, 0);
	if (!tally)
		return TP_NEXT;
	tp_add(&tally->packets, 1);
	return tp_settings(ctx)->enforce ? tp_drop(ctx, BLOCKED) : TP_NEXT;
}

TP_FUNCTION(.ahead = ahead, .rounds = 2, .act = act);
