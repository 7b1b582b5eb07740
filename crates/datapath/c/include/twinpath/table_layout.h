/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* How a shared table lies in memory. table.h has the protocol. Rust is generated from this. */
#pragma once

#include "types.h"

#define TP_BUCKET_SLOTS 15
#define TP_RECORD_WORDS 7
/* Of a plain record. One with more than 16 takes two or three lines. */
#define TP_MAX_VALUE_BYTES 128
#define TP_TABLE_ALIASES 128

/* The lowest bit of a record's state: it is assured. A full table gives up only the others. */
#define TP_ASSURED 1

/* An expiry that is never reached. */
#define TP_FOREVER 0x0fffffff

struct tp_table_head {
	struct tp_seed seed;
	u32 buckets;
	u32 records;
	u32 tag_mask;
	u32 stride; /* between the records that an insert tries; shares no factor with `records` */
	u64 unused[4];
	/* The rest is written by inserts, so it has a cache line of its own. */
	u32 fresh; /* records from here on were never used */
	u32 full_until; /* a second at which an insert found no free record, plus two */
	u64 evicted;
	u64 unused_too[6];
	/* Addresses that records name by their number. Each is zero, until it is set for good. */
	struct tp_addr aliases[TP_TABLE_ALIASES];
};

/* A slot is zero, or a tag from the key's hash, the record's number and which of its keys. */
struct tp_bucket {
	u32 slot[TP_BUCKET_SLOTS];
	u32 lock; /* zero, or its owner */
};

/*
 * `control` holds, from the lowest bit up:
 *   28  expiry: the second from which the record is dead; zero if it has no index entries
 *    4  state, which the table's user may change
 *   10  kind, which like `word` is fixed for the record's life
 *    1  busy: a writer has the record, and the lowest 32 bits name the writer instead
 *   21  generation, which rises whenever a writer takes the record
 */
struct tp_record {
	u64 control;
	u64 word[TP_RECORD_WORDS];
};

/* A whole copy of a record, and where it came from. */
struct tp_hit {
	struct tp_record record;
	u32 index;
	u32 side; /* which of its keys matched */
};

enum tp_insert_result {
	TP_INSERTED,
	TP_EXISTS, /* another record has the first key */
	TP_CLASH, /* another record has the second key */
	TP_FULL,
	TP_CONTENDED, /* a bucket stayed locked, or another CPU took the record: try again */
};

_Static_assert(sizeof(struct tp_bucket) == 64 && sizeof(struct tp_record) == 64, "a line each");
_Static_assert(offsetof(struct tp_table_head, fresh) == 128, "a line apart");
