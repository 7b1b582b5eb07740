/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Which record a new session gets, and which sessions give way to it.
 *
 * Nothing is told when a record expires, so nobody's share can be counted. Instead the last eighth
 * of a table is a reserve, in which each flow may use only a few records:
 *
 *	| common                                  | TCP | other protocols | the host's own |
 *
 * Each part consists of groups of 16. In a group, keyed hashes of the client's address and of the
 * service each choose one record in four. So whoever fills the table leaves the others three
 * quarters of the records that are open to them, and all of the other parts.
 */
#pragma once

#include "session_record.h"

#define SESSION_RESERVE_SHARE 8
#define SESSION_GROUP 16
#define SESSION_RESERVE_TRIES 32
/* A session is young until it has been silent for a whole second, which two ticks prove. */
#define SESSION_OLD_SECONDS 2
/* With this many that could give way in one search, each is seldom the one that does. */
#define SESSION_PLENTY 16
/* A prime above any number of records, so its multiples visit all of them. */
#define SESSION_STRIDE 16777259ull

/* Among whom a table is shared. */
enum session_sharing {
	SESSION_UNSHARED, /* no reserve: see tp_table_pick() */
	SESSION_BY_CLIENT,
	SESSION_BY_SERVICE,
	SESSION_BY_SERVICE_AND_HOST,
};

/* The state of a search is in the scratch, where the verifier does not tell its values apart. */
struct session_search {
	u32 cursor;
	u16 rank; /* of the best so far, or zero */
	u8 candidates;
	u8 own; /* those of them that are the new flow's owner's */
};

/*
 * Ranks, from the last to give way, to which the age is added. An owner that a search meets twice
 * has much of the table, and so pays for its new flow itself.
 */
enum {
	SESSION_LAPSED = 1, /* see session_has_lapsed(); it has no age added, and is no candidate */
	SESSION_YOUNG_FIRST_OWN,
	SESSION_YOUNG_OTHER = SESSION_YOUNG_FIRST_OWN + SESSION_OLD_SECONDS,
	SESSION_YOUNG_OWN = SESSION_YOUNG_OTHER + SESSION_OLD_SECONDS,
	SESSION_OLD = SESSION_YOUNG_OWN + SESSION_OLD_SECONDS,
};

/* The seconds that have begun since the last packet of a live session. session_timeouts.h has it. */
tp_inline u32 session_age(const struct session_timeouts *timeouts, u64 control, u32 now);

/* Whether its replies never pass here. SESSION_TCP() has it. */
tp_inline bool session_is_one_way(struct tp_ctx *ctx, const struct tp_record *record);

/*
 * Without replies, all that assures a session can be forged. So such a session is the last to give
 * way, once it has been silent for as long as an unassured one would have lasted.
 */
tp_inline bool session_has_lapsed(struct tp_ctx *ctx, const struct session_timeouts *timeouts,
				  const struct tp_record *record, u32 age)
{
	return session_is_one_way(ctx, record) && age > timeouts->tcp_half_closed;
}

/* Notes one more that could give way. True if it is the best so far. */
tp_inline bool session_search_note(struct session_search *search, u32 age, bool is_own)
{
	u32 rank = age < 0x7fff ? age : 0x7fff;

	search->candidates++;
	search->own += is_own;
	if (age >= SESSION_OLD_SECONDS || (is_own && search->own > 1))
		rank += SESSION_YOUNG_OWN;
	else
		rank += is_own ? SESSION_YOUNG_FIRST_OWN : SESSION_YOUNG_OTHER;
	if (rank <= search->rank)
		return false;
	search->rank = rank;
	return true;
}

/* Notes any live session. True if it is the best so far. */
tp_inline bool session_search_weigh(struct tp_ctx *ctx, struct session_search *search,
				    const struct session_timeouts *timeouts,
				    const struct tp_record *record, u64 control, u32 now,
				    bool is_own)
{
	u32 age = session_age(timeouts, control, now);

	if (!(tp_control_state(control) & SESSION_ASSURED))
		return session_search_note(search, age, is_own);
	if (search->rank || !session_has_lapsed(ctx, timeouts, record, age))
		return false;
	search->rank = SESSION_LAPSED;
	return true;
}

/* Whether a search that finds nothing free may end here. A flood would pay dearly for going on. */
tp_inline bool session_search_is_enough(const struct session_search *search)
{
	return search->candidates >=
	       (search->rank >= SESSION_OLD ? TP_EVICT_TRIES : SESSION_PLENTY);
}

/* Whether the best is to give way. Else whoever is refused most would end all handshakes. */
tp_inline bool session_search_may_evict(const struct session_search *search)
{
	return search->rank >= SESSION_YOUNG_OWN || search->candidates >= SESSION_PLENTY ||
	       (search->own && search->candidates == 1) || search->rank == SESSION_LAPSED;
}

tp_inline u8 session_protocol(u64 control)
{
	u32 kind = tp_control_kind(control);
	u32 aliased = session_mask(kind, SESSION_OWN_SOURCE) & session_mask(kind, SESSION_IPV6);
	u32 protocol = TP_UDP ^ ((TP_UDP ^ TP_TCP) & session_mask(kind, SESSION_ALIAS_TCP));

	return kind ^ ((kind ^ protocol) & aliased);
}

/* A hash of a record's client. In an IPv6 address, the host chooses the second half. */
tp_inline u64 session_client_of(const struct tp_seed *seed, const struct tp_record *record)
{
	return tp_hash_word(seed->key, record->word[SESSION_CLIENT]);
}

tp_inline u64 session_service_of(const struct tp_seed *seed, const struct tp_record *record)
{
	return tp_hash_word(seed->key + 2, record->word[SESSION_SERVICE]) +
	       tp_hash_word(seed->key + 4, record->word[SESSION_SERVICE + 1]) +
	       seed->key[6] * ((u32)record->word[SESSION_PORTS] >> 16);
}

/* One of four, which is another for each `owner` in each `group`. */
tp_inline u32 session_member(u64 owner, u32 group)
{
	u64 hash = (owner ^ owner >> 32 ^ group) * 0x9e3779b97f4a7c15;

	return (hash ^ hash >> 32) * 0x9e3779b97f4a7c15 >> 62;
}

tp_inline bool session_same_owner(const struct tp_record *a, struct tp_record *b,
				  enum session_sharing sharing)
{
	if (sharing == SESSION_BY_CLIENT)
		return a->word[SESSION_CLIENT] == tp_load(&b->word[SESSION_CLIENT]);
	return !((a->word[SESSION_SERVICE] ^ tp_load(&b->word[SESSION_SERVICE])) |
		 (a->word[SESSION_SERVICE + 1] ^ tp_load(&b->word[SESSION_SERVICE + 1])) |
		 (u32)(a->word[SESSION_PORTS] ^ tp_load(&b->word[SESSION_PORTS])) >> 16);
}

/* A search for a record. All but the pointers are constants. */
struct session_room {
	const struct tp_table *table;
	enum session_sharing sharing;
	const struct session_timeouts *timeouts;
	struct tp_insert *insert; /* `other` gets the record */
	struct session_search *search;
	/* session_weigh() out of line, or Linux 6.1 would verify it for each step of a search. */
	int (*weigh)(struct tp_ctx *ctx, u64 index);
};

tp_inline void session_set_victim(const struct session_room *room, u32 index, u64 control)
{
	room->insert->other.record.control = control;
	room->insert->other.index = index;
}

/* Makes a live record the victim if it is the best so far. */
tp_inline int session_weigh(struct tp_ctx *ctx, const struct session_room *room, u32 index)
{
	struct tp_record *record = room->table->record(ctx, index);
	const struct tp_insert *insert = room->insert;
	u64 control = record ? tp_load(&record->control) : TP_BUSY;

	if (!(control & TP_BUSY) &&
	    session_search_weigh(ctx, room->search, room->timeouts, record, control, insert->now,
				 session_same_owner(&insert->draft, record, room->sharing)))
		session_set_victim(room, index, control);
	return 0;
}

/* Likewise, any record. True if it is free. */
tp_inline bool session_consider(struct tp_ctx *ctx, const struct session_room *room, u32 index)
{
	struct tp_record *record = room->table->record(ctx, index);
	u64 control = record ? tp_load(&record->control) : TP_BUSY;

	if (control & TP_BUSY)
		return false;
	if (tp_control_expiry(control) <= room->insert->now) {
		session_set_victim(room, index, control);
		return true;
	}
	if (!(tp_control_state(control) & SESSION_ASSURED) || session_is_one_way(ctx, record))
		room->weigh(ctx, index);
	return false;
}

tp_inline u32 session_parts(enum session_sharing sharing)
{
	return sharing == SESSION_BY_SERVICE_AND_HOST ? 3 : 2;
}

/* In each part of the reserve. A table of a few hundred records has none. */
tp_inline u32 session_groups(const struct tp_table_head *head, enum session_sharing sharing)
{
	return head->records / (SESSION_RESERVE_SHARE * SESSION_GROUP * session_parts(sharing));
}

tp_inline u32 session_common_records(const struct tp_table_head *head, enum session_sharing sharing)
{
	return head->records -
	       session_groups(head, sharing) * SESSION_GROUP * session_parts(sharing);
}

/* True if it has found a free record in the draft's part of the reserve. */
tp_inline bool session_search_reserve(struct tp_ctx *ctx, const struct session_room *room,
				      const struct tp_table_head *head, bool for_host)
{
	const struct tp_record *draft = &room->insert->draft;
	u32 groups = session_groups(head, room->sharing);
	u32 part = for_host ? 2 : session_protocol(draft->control) != TP_TCP;
	u32 first = session_common_records(head, room->sharing) + part * groups * SESSION_GROUP;
	/* What a server on the host sends has one source port, and so counts as one client. */
	u64 client = for_host ? head->seed.key[0] * (u16)draft->word[SESSION_PORTS]
			      : session_client_of(&head->seed, draft);
	u64 service = session_service_of(&head->seed, draft);

	/* Among clients alone, each of their ports counts as a service. */
	if (room->sharing == SESSION_BY_CLIENT)
		service += head->seed.key[7] * (u16)draft->word[SESSION_PORTS];
	if (!groups)
		return false;
#pragma nounroll
	for (u32 i = 0; i < SESSION_RESERVE_TRIES; i++) {
		u32 group = (room->search->cursor + SESSION_STRIDE) % groups;

		room->search->cursor = group;
		if (session_consider(ctx, room,
				     first + group * SESSION_GROUP +
					     session_member(client, group) * 4 +
					     session_member(service, group)))
			return true;
		tp_barrier();
	}
	return false;
}

/* What a search of a full table is likely to read. In BPF, early loads gain nothing. */
tp_inline void session_prefetch_candidates(struct tp_ctx *ctx, const struct session_room *room,
					   const struct tp_table_head *head)
{
	u32 index = room->search->cursor;

	for (u32 i = 0; i < SESSION_PLENTY + SESSION_PLENTY / SESSION_RESERVE_SHARE; i++) {
		index += head->stride;
		index -= index >= head->records ? head->records : 0;
		tp_prefetch(room->table->record(ctx, index));
	}
}

/*
 * Picks a record for the draft: one that is free, else that of the oldest unassured session.
 * Call it from TP_COLD.
 */
tp_inline bool session_pick(struct tp_ctx *ctx, const struct session_room *room, bool for_host)
{
	struct tp_table_head *head = room->table->head(ctx, 0);
	struct session_search *search = room->search;
	struct tp_insert *insert = room->insert;
	const struct tp_record *draft = &insert->draft;
	u64 dice;

	for_host &= room->sharing == SESSION_BY_SERVICE_AND_HOST;
	if (!head)
		return false;
	if (tp_load(&head->fresh) < head->records) {
		insert->other.index = tp_fetch_add(&head->fresh, 1);
		insert->other.record.control = 0;
		if (insert->other.index < session_common_records(head, room->sharing))
			return true;
		tp_store(&head->fresh, head->records);
	}
	/* The time makes a key that is refused look elsewhere when it comes again. */
	dice = session_client_of(&head->seed, draft) + session_service_of(&head->seed, draft) +
	       tp_hash_word(head->seed.key + 8, draft->word[SESSION_PORTS]) + insert->now;
	dice = (dice ^ dice >> 32) * 0x9e3779b97f4a7c15;
	search->cursor = dice >> 32;
	search->rank = search->candidates = search->own = 0;
	tp_barrier();
	if (for_host && session_search_reserve(ctx, room, head, true))
		return true;
	search->cursor = tp_hash_range(dice, head->records);
	if (TP_PREFETCHES && tp_load(&head->full_until) > insert->now)
		session_prefetch_candidates(ctx, room, head);
#pragma nounroll
	for (u32 i = 0; i < TP_CLAIM_TRIES; i++) {
		tp_barrier();
		search->cursor += head->stride;
		if (search->cursor >= head->records)
			search->cursor -= head->records;
		tp_barrier();
		if (search->cursor < session_common_records(head, room->sharing) &&
		    session_consider(ctx, room, search->cursor))
			return true;
		tp_barrier();
		if (tp_load(&head->full_until) > insert->now && session_search_is_enough(search))
			return true;
	}
	tp_store(&head->full_until, insert->now + 2);
	if (search->rank >= SESSION_OLD || session_search_is_enough(search))
		return true;
	if (!for_host && session_search_reserve(ctx, room, head, false))
		return true;
	return session_search_may_evict(search);
}
