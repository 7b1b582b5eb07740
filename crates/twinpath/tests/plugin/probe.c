/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Uses every part of the interface. A UDP packet's destination port says what to do. */
#include <twinpath/function.h>
#include <twinpath/rewrite.h>
#include <twinpath/shared.h>

enum order {
	JOIN = 1,
	CHARGE,
	LEAVE,
	SEND_ON,
	SEND_BACK,
	MISBEHAVE,
	WRAP
};
enum strangers {
	ALLOW,
	REFUSE
};

struct settings {
	struct tp_prefix inside;
	struct tp_ip target;
	u32 lease;
	enum strangers strangers;
	int credit;
	u16 port_be;
	struct tp_mac mac;
	bool counting;
	char label[3];
};
TP_SETTINGS(struct settings);
TP_DEFAULTS(.strangers = REFUSE, .credit = -1, .port_be = tp_be16(53), .counting = true);
TP_RANGE(lease, 1, 3600);

enum {
	STRANGER,
	NO_MEMBER,
	CHARGED,
	LEFT = 15
};
TP_COUNTERS([STRANGER] = TP_DROPS("stranger"), [NO_MEMBER] = TP_DROPS("no_member"),
	    [CHARGED] = TP_COUNTS("charged"), [LEFT] = TP_COUNTS("left"));

struct member {
	struct tp_ip address;
	u16 port_be;
	u8 unused[6];
};
struct membership {
	u32 account;
};
struct balance {
	u64 packets;
	long long credit;
};
struct usage {
	u64 bytes;
};
TP_SHARED_TABLE(members, struct member, struct membership, 100);
TP_SHARED_TABLE(accounts, u32, struct balance, 100);
TP_SHARED_ARRAY(usages, struct usage, 4);
TP_SHARED_ARRAY(lanes, u64, TP_PER_LANE);
TP_SCRATCH(struct member);

tp_inline void find(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);

	*tp_scratch(ctx) = (struct member){ tp_ip_of(&flow->src, flow->family), flow->sport_be };
}

/* The second lookup depends on the first. */
tp_inline void ahead(struct tp_ctx *ctx, u32 round)
{
	struct membership found;

	if (round < 2)
		members_prefetch(ctx, tp_scratch(ctx), round);
	else if (members_get(ctx, tp_scratch(ctx), &found))
		accounts_prefetch(ctx, &found.account, round - 2);
}

/* Writes the account's number of packets so far into the source MAC address. */
tp_inline enum tp_verdict charge(struct tp_ctx *ctx)
{
	struct membership found;
	struct balance *balance;
	struct usage *usage;
	struct tp_eth *eth;

	if (!members_get(ctx, tp_scratch(ctx), &found))
		return tp_drop(ctx, NO_MEMBER);
	balance = accounts_hold(ctx, &found.account, TP_FOREVER);
	usage = usages_at(ctx, found.account);
	eth = tp_data(ctx, 0, sizeof(*eth));
	if (!balance || !eth)
		return TP_DROP;
	eth->src.word[2] = tp_be16(tp_fetch_add(&balance->packets, 1) + 1);
	tp_add(&balance->credit, tp_settings(ctx)->credit);
	if (usage)
		tp_add(&usage->bytes, tp_length(ctx));
	if (tp_settings(ctx)->counting)
		tp_count(ctx, CHARGED);
	return TP_NEXT;
}

tp_inline int wrap_body(struct tp_ctx *ctx, u64 bytes)
{
	struct tp_eth *eth;

	tp_finish_checksum(ctx);
	if (!tp_move_head(ctx, -(int)bytes) || !(eth = tp_data(ctx, 0, sizeof(*eth))))
		return TP_DROP;
	*eth = (struct tp_eth){ tp_settings(ctx)->mac, .type_be = tp_settings(ctx)->label[0] };
	return TP_BOUNCE;
}
TP_COLD(wrap, wrap_body);

tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	const struct settings *settings = tp_settings(ctx);
	const u8 *first = tp_data(ctx, tp_headers(ctx)->l4 + sizeof(struct tp_udp), 1);
	u64 *seen = lanes_at(ctx, tp_lane(ctx));
	struct tp_flow to = *tp_flow(ctx);

	if (to.protocol != TP_UDP || !first || !seen)
		return TP_NEXT;
	++*seen;
	if (!tp_prefix_holds(&settings->inside, &tp_scratch(ctx)->address))
		return settings->strangers == ALLOW ? TP_NEXT : tp_drop(ctx, STRANGER);
	switch (tp_be16(to.dport_be)) {
	case JOIN:
		members_put(ctx, tp_scratch(ctx), &(struct membership){ *first }, settings->lease);
		return TP_NEXT;
	case CHARGE:
		return charge(ctx);
	case LEAVE:
		if (members_delete(ctx, tp_scratch(ctx)))
			tp_count(ctx, LEFT);
		return TP_NEXT;
	case SEND_ON:
		to.dst = tp_ip_addr(&settings->target);
		to.dport_be = settings->port_be;
		tp_rewrite(ctx, &to);
		tp_set_tx_queue(ctx, 0);
		return TP_NEXT;
	case SEND_BACK:
		return tp_trim(ctx, 20) ? TP_BOUNCE : TP_DROP;
	case MISBEHAVE:
		return 3;
	case WRAP:
		return wrap(ctx, sizeof(struct tp_eth));
	default:
		return TP_NEXT;
	}
}

TP_FUNCTION(.find = find, .ahead = ahead, .rounds = 4, .act = act);
