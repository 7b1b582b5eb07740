/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* How a function declares a table of sessions, and looks a key up in it. */
#pragma once

#include "session_timeouts.h"

/* What session_fast_path.h has found. */
struct session_fast {
	struct tp_flow to; /* of a session whose packets are wrapped, the destination has no port */
	u32 flags; /* for the packet's headers */
	int before; /* from session_check_tcp(), if it was called. `hit` then has the session */
};

struct session_work {
	struct tp_place place;
	union {
		/* What session_prefetch() has found, until `act` looks anything up. */
		struct {
			u32 aimed;
			struct tcp_glance glance;
		};
		struct tp_hit hit;
	};
	struct tp_flow other; /* the reverse key of a new session, or the key of a quoted packet */
	union {
		struct tp_insert insert;
		struct tp_headers quoted;
		struct session_fast fast;
		struct {
			/* An insert works out its keys only once a record has been picked. */
			u8 draft_and_victim[offsetof(struct tp_insert, key)];
			struct session_search search;
		};
	};
};

/*
 * Always a constant, so these calls are inlined. An insert into a shared table is `pick`, `claim` and
 * `insert` in turn, as a chain of calls has 512 bytes of stack in all.
 */
struct session_table {
	struct tp_table table;
	struct session_work *(*work)(struct tp_ctx *ctx);
	int (*pick)(struct tp_ctx *ctx, u64 for_host);
	int (*claim)(struct tp_ctx *ctx, u64 unused);
	int (*insert)(struct tp_ctx *ctx, u64 unused);
	int (*remove)(struct tp_ctx *ctx, u64 unused);
};

/* `key` is session_key, or a quicker one of session_record.h that fits all of the table's records. */
#define SESSION_TABLE(name, key, sharing)                                                     \
	TP_TABLE_ARRAYS(name);                                                                \
	tp_inline int name##_find_rival(struct tp_ctx *ctx, u64 side);                        \
	static const struct tp_table name##_table =                                           \
		TP_TABLE_WITH(name, 2, NULL, key, name##_find_rival);                         \
	tp_inline struct session_work *name##_work(struct tp_ctx *ctx)                        \
	{                                                                                     \
		return &tp_scratch(ctx)->session;                                             \
	}                                                                                     \
	tp_inline int name##_weigh(struct tp_ctx *ctx, u64 index);                            \
	tp_inline struct session_room name##_room(struct tp_ctx *ctx)                         \
	{                                                                                     \
		struct session_work *work = name##_work(ctx);                                 \
		return (struct session_room){                                                 \
			&name##_table, sharing,	      &tp_settings(ctx)->timeouts,            \
			&work->insert, &work->search, name##_weigh                            \
		};                                                                            \
	}                                                                                     \
	tp_inline int name##_weigh_body(struct tp_ctx *ctx, u64 index)                        \
	{                                                                                     \
		const struct session_room room = name##_room(ctx);                            \
		return session_weigh(ctx, &room, index);                                      \
	}                                                                                     \
	TP_COLD(name##_weigh, name##_weigh_body);                                             \
	tp_inline int name##_pick_body(struct tp_ctx *ctx, u64 for_host)                      \
	{                                                                                     \
		const struct session_room room = name##_room(ctx);                            \
		return session_pick(ctx, &room, for_host);                                    \
	}                                                                                     \
	tp_inline int name##_find_rival_body(struct tp_ctx *ctx, u64 side)                    \
	{                                                                                     \
		return tp_table_find_rival(ctx, &name##_table, &name##_work(ctx)->insert,     \
					   side & 1);                                         \
	}                                                                                     \
	TP_COLD(name##_find_rival, name##_find_rival_body);                                   \
	tp_inline int name##_insert_body(struct tp_ctx *ctx, u64 unused)                      \
	{                                                                                     \
		struct tp_insert *insert = &name##_work(ctx)->insert;                         \
		if (sharing == SESSION_UNSHARED)                                              \
			return tp_table_insert(ctx, &name##_table, insert);                   \
		return tp_table_put(ctx, &name##_table, insert,                               \
				    name##_records_at(ctx, insert->index));                   \
	}                                                                                     \
	tp_inline int name##_claim_body(struct tp_ctx *ctx, u64 unused)                       \
	{                                                                                     \
		struct tp_insert *insert = &name##_work(ctx)->insert;                         \
		tp_table_place_draft(ctx, &name##_table, insert);                             \
		tp_fetch_early(name##_table.bucket(ctx, insert->place[1].bucket));            \
		tp_barrier();                                                                 \
		return !!tp_table_claim(ctx, &name##_table, insert);                          \
	}                                                                                     \
	TP_COLD(name##_claim, name##_claim_body);                                             \
	TP_COLD(name##_pick, name##_pick_body);                                               \
	tp_inline int name##_remove_body(struct tp_ctx *ctx, u64 unused)                      \
	{                                                                                     \
		return tp_table_remove(ctx, &name##_table, &name##_work(ctx)->hit);           \
	}                                                                                     \
	TP_COLD(name##_insert, name##_insert_body);                                           \
	TP_COLD(name##_remove, name##_remove_body);                                           \
	static const struct session_table name = { TP_TABLE_IN(name, 2, NULL, key),           \
						   name##_work,                               \
						   sharing == SESSION_UNSHARED ? NULL         \
									       : name##_pick, \
						   name##_claim,                              \
						   name##_insert,                             \
						   name##_remove }

tp_inline void session_prepare(struct tp_ctx *ctx, const struct session_table *sessions,
			       const struct tp_flow *key)
{
	struct tp_place *place = &sessions->work(ctx)->place;

	tp_table_place(ctx, &sessions->table, key, place);
	tp_table_prefetch_bucket(ctx, &sessions->table, place);
}

/* Looks a key up that was not prepared, and changes nothing. */
tp_inline bool session_get(struct tp_ctx *ctx, const struct session_table *sessions,
			   const struct tp_flow *key, u32 now)
{
	struct session_work *work = sessions->work(ctx);

	tp_table_place(ctx, &sessions->table, key, &work->place);
	return tp_table_get(ctx, &sessions->table, key, &work->place, now, &work->hit);
}
