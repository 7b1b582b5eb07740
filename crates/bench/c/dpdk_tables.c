/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A firewall on one of DPDK's tables, as a peer of the user engine. It does the least that the job
 * takes: it reads a key from each IPv4 frame of a batch, looks them up at once, and counts the hits.
 *
 * Usage: dpdk-tables rte_hash|rte_fib|rte_acl
 * src/functions/dpdk.rs writes its input and reads its output.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <rte_acl.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_fib.h>
#include <rte_hash.h>
#include <rte_hash_crc.h>

#include "bench_layout.h"

/* As the user engine's driver has them. */
#define BATCH 64
#define CHUNK 2048
#define HEADROOM 256
#define FRAME 60

/* In host order. */
struct rule {
	u32 address[2];
	u16 first_port[2];
	u16 last_port[2];
	u8 length[2];
	u16 protocol;
};

static _Alignas(4096) u8 memory[BATCH][CHUNK];
static struct baseline_key keys[BATCH];
static const void *key_pointers[BATCH];
static struct rte_hash *hash;
static struct rte_fib *fib;
static struct rte_acl_ctx *acl;
/* A rule's is at its number plus one, and the first counts the misses. */
static u64 *hits;

static void check(bool is_fine, const char *what)
{
	if (is_fine)
		return;
	fprintf(stderr, "dpdk-tables: cannot %s: %s\n", what, rte_strerror(rte_errno));
	exit(1);
}

static void *read_all(size_t size, size_t count)
{
	void *all = calloc(count, size);

	check(all && fread(all, size, count, stdin) == count, "read its input");
	return all;
}

static void fill_hash(const struct rule *rules, u32 count)
{
	hash = rte_hash_create(&(struct rte_hash_parameters){ .name = "rules",
							      .entries = 2 * count + 8,
							      .key_len = sizeof(*keys),
							      .hash_func = rte_hash_crc });
	check(hash, "make a hash table");
	for (const struct rule *rule = rules; rule != rules + count; rule++) {
		struct baseline_key key = { tp_be32(rule->address[0]), tp_be32(rule->address[1]),
					    tp_be32((u32)rule->first_port[0] << 16 |
						    rule->first_port[1]),
					    rule->protocol };

		check(rte_hash_add_key(hash, &key) >= 0, "add a key");
	}
}

static void fill_fib(const struct rule *rules, u32 count)
{
	struct rte_fib_conf conf = { .type = RTE_FIB_DIR24_8,
				     .max_routes = count,
				     .dir24_8 = { RTE_FIB_DIR24_8_4B, count + 64 } };

	fib = rte_fib_create("rules", SOCKET_ID_ANY, &conf);
	check(fib, "make a FIB");
	for (u32 i = 0; i < count; i++)
		check(!rte_fib_add(fib, rules[i].address[0], rules[i].length[0], i + 1),
		      "add a prefix");
}

RTE_ACL_RULE_DEF(acl_rule, 5);

static void fill_acl(const struct rule *rules, u32 count)
{
	const u32 ports = offsetof(struct baseline_key, ports_be);
	const struct rte_acl_config config = {
		.num_categories = 1,
		.num_fields = 5,
		.defs = { { RTE_ACL_FIELD_TYPE_BITMASK, 1, 0, 0,
			    offsetof(struct baseline_key, protocol) },
			  { RTE_ACL_FIELD_TYPE_MASK, 4, 1, 1,
			    offsetof(struct baseline_key, src_be) },
			  { RTE_ACL_FIELD_TYPE_MASK, 4, 2, 2,
			    offsetof(struct baseline_key, dst_be) },
			  { RTE_ACL_FIELD_TYPE_RANGE, 2, 3, 3, ports },
			  { RTE_ACL_FIELD_TYPE_RANGE, 2, 4, 3, ports + 2 } },
	};

	acl = rte_acl_create(
		&(struct rte_acl_param){ "rules", SOCKET_ID_ANY, sizeof(struct acl_rule), count });
	check(acl, "make an ACL");
	for (u32 i = 0; i < count; i++) {
		struct acl_rule rule = { { 1, count - i, i + 1 } };

		rule.field[0] =
			(struct rte_acl_field){ { .u8 = rules[i].protocol }, { .u8 = 0xff } };
		for (u32 end = 0; end < 2; end++) {
			rule.field[1 + end].value.u32 = rules[i].address[end];
			rule.field[1 + end].mask_range.u32 = rules[i].length[end];
			rule.field[3 + end].value.u16 = rules[i].first_port[end];
			rule.field[3 + end].mask_range.u16 = rules[i].last_port[end];
		}
		check(!rte_acl_add_rules(acl, (struct rte_acl_rule *)&rule, 1), "add a rule");
	}
	check(!rte_acl_build(acl, &config), "build the ACL");
}

static void run_batch(void)
{
	u32 found[BATCH];

	for (u32 i = 0; i < BATCH; i++) {
		const u8 *frame = memory[i] + HEADROOM, *ip = frame + 14;

		if (frame[12] != 8 || frame[13])
			abort();
		memcpy(&keys[i].src_be, ip + 12, 8);
		memcpy(&keys[i].ports_be, ip + (*ip & 15) * 4, 4);
		keys[i].protocol = ip[9];
	}
	if (hash) {
		rte_hash_lookup_bulk(hash, key_pointers, BATCH, (int32_t *)found);
		for (u32 i = 0; i < BATCH; i++)
			found[i] = (int32_t)found[i] < 0 ? 0 : found[i] + 1;
	} else if (fib) {
		uint64_t hops[BATCH];

		for (u32 i = 0; i < BATCH; i++)
			found[i] = tp_be32(keys[i].src_be);
		rte_fib_lookup_bulk(fib, found, hops, BATCH);
		for (u32 i = 0; i < BATCH; i++)
			found[i] = hops[i];
	} else {
		rte_acl_classify(acl, (const u8 **)key_pointers, found, BATCH, 1);
	}
	for (u32 i = 0; i < BATCH; i++)
		hits[found[i]]++;
}

static u64 now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* Gives its nanoseconds. */
static u64 lap(const struct bench_fields *sequence, u32 length, bool only_writes)
{
	static u32 next;
	u64 start = now_ns();

	for (u32 batch = 0; batch < BENCH_LAP / BATCH; batch++) {
		for (u32 i = 0; i < BATCH; i++) {
			memcpy(memory[i] + HEADROOM + BENCH_FIELDS_OFFSET, &sequence[next],
			       sizeof(*sequence));
			next = next + 1 < length ? next + 1 : 0;
		}
		asm volatile("" ::"r"(memory) : "memory");
		if (!only_writes)
			run_batch();
	}
	return now_ns() - start;
}

int main(int argc, char **argv)
{
	char *options[] = { argv[0],
			    "--no-huge",
			    "-m4096",
			    "--no-pci",
			    "--no-shconf",
			    "--no-telemetry",
			    "--force-max-simd-bitwidth=512",
			    "--log-level=error" };
	const u32 *counts = read_all(sizeof(u32), 2);
	const u8 *frame = read_all(FRAME, 1);
	const struct rule *rules = read_all(sizeof(*rules), counts[0]);
	const struct bench_fields *sequence = read_all(sizeof(*sequence), counts[1]);
	u32 laps;

	check(argc == 2 && rte_eal_init(RTE_DIM(options), options) >= 0, "start");
	if (!strcmp(argv[1], "rte_hash"))
		fill_hash(rules, counts[0]);
	else if (!strcmp(argv[1], "rte_fib"))
		fill_fib(rules, counts[0]);
	else
		fill_acl(rules, counts[0]);
	hits = calloc(2 * counts[0] + 9, sizeof(*hits));
	check(hits, "make the counters");
	for (u32 i = 0; i < BATCH; i++) {
		memcpy(memory[i] + HEADROOM, frame, FRAME);
		key_pointers[i] = &keys[i];
	}
	/* For each turn: so many laps with lookups, as many without, and the misses among them. */
	while (fread(&laps, sizeof(laps), 1, stdin)) {
		hits[0] = 0;
		for (u32 i = 0; i < 2 * laps; i++)
			fwrite(&(u64){ lap(sequence, counts[1], i >= laps) }, sizeof(u64), 1,
			       stdout);
		fwrite(hits, sizeof(*hits), 1, stdout);
		fflush(stdout);
	}
	return 0;
}
