/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A NIC with ntuple rules and RSS, which no emulator has. Preloaded into a program, it answers the
 * ethtool ioctls for those on the interface in0, and leaves all others to the kernel.
 *
 * MODEL_STATE is the file that holds the NIC, all zeroes when new. MODEL_LOG gets each request
 * that changes a rule or a table, in hexadecimal. MODEL_TRAITS may have these words:
 *
 *   contexts     further RSS tables, as mlx5 has
 *   one-mask     all rules of a flow type must look at the same fields, as on i40e
 *   picks        the driver chooses each rule's location, as bnxt does
 *   small        room for three rules
 *   no-ntuple    the feature cannot be turned on
 *   fixed-table  the RSS table cannot be changed
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	QUEUES = 4,
	ENTRIES = 64,
	CONTEXTS = 4,
	LOCATIONS = 128,
	KEY_BYTES = 40
};

struct nic {
	__u32 ntuple;
	struct table {
		__u32 set;
		__u32 queue[ENTRIES];
	} tables[CONTEXTS];
	struct rule {
		struct ethtool_rx_flow_spec spec; /* unused while its flow type is zero */
		__u64 context;
	} rules[LOCATIONS];
};

static bool has(const char *trait)
{
	return strstr(getenv("MODEL_TRAITS"), trait);
}

static __u32 room(void)
{
	return has("small") ? 3 : LOCATIONS;
}

static void note(const char *what, __u32 number, const void *bytes, size_t length)
{
	FILE *log = fopen(getenv("MODEL_LOG"), "a");

	fprintf(log, "%s %u ", what, number);
	for (size_t i = 0; i < length; i++)
		fprintf(log, "%02x", ((const unsigned char *)bytes)[i]);
	fputc('\n', log);
	fclose(log);
}

static int list(struct nic *nic, struct ethtool_rxnfc *request)
{
	bool all = request->cmd == ETHTOOL_GRXCLSRLALL;
	__u32 count = 0;

	for (__u32 at = 0; at < LOCATIONS; at++) {
		if (!nic->rules[at].spec.flow_type)
			continue;
		if (all && count == request->rule_cnt)
			return EMSGSIZE;
		if (all)
			request->rule_locs[count] = at;
		count++;
	}
	request->rule_cnt = count;
	request->data = room() | (has("picks") && !all ? RX_CLS_LOC_SPECIAL : 0);
	return 0;
}

static int insert(struct nic *nic, struct ethtool_rxnfc *request)
{
	struct ethtool_rx_flow_spec spec = request->fs;
	__u32 context = spec.flow_type & FLOW_RSS ? request->rss_context : 0;

	if (!nic->ntuple)
		return EOPNOTSUPP;
	if (has("picks") != (spec.location == RX_CLS_LOC_ANY))
		return EINVAL;
	for (__u32 at = room(); at--;) {
		struct ethtool_rx_flow_spec *other = &nic->rules[at].spec;

		if (spec.location == RX_CLS_LOC_ANY && !other->flow_type)
			spec.location = at;
		if (has("one-mask") && other->flow_type == spec.flow_type &&
		    memcmp(&other->m_u, &spec.m_u, sizeof(spec.m_u)))
			return EOPNOTSUPP;
	}
	if (spec.location >= room() || context >= CONTEXTS ||
	    (context && !nic->tables[context].set))
		return EINVAL;
	if (spec.ring_cookie >= QUEUES && spec.ring_cookie != RX_CLS_FLOW_DISC)
		return EINVAL;
	/* ethtool leaves the fields that the command does not use as its stack had them. */
	note("insert", context, &request->fs, sizeof(request->fs));
	nic->rules[spec.location] = (struct rule){ spec, context };
	request->fs.location = spec.location;
	return 0;
}

static int get_or_delete(struct nic *nic, struct ethtool_rxnfc *request)
{
	__u32 at = request->fs.location;

	if (at >= LOCATIONS || !nic->rules[at].spec.flow_type)
		return ENOENT;
	if (request->cmd == ETHTOOL_GRXCLSRULE) {
		request->fs = nic->rules[at].spec;
		request->rss_context = nic->rules[at].context;
	} else {
		note("delete", at, NULL, 0);
		memset(&nic->rules[at], 0, sizeof(struct rule));
	}
	return 0;
}

static int get_table(struct nic *nic, struct ethtool_rxfh *request)
{
	if (request->rss_context >= CONTEXTS ||
	    (request->indir_size && request->indir_size != ENTRIES))
		return EINVAL;

	struct table *table = &nic->tables[request->rss_context];

	for (__u32 i = 0; i < request->indir_size; i++)
		request->rss_config[i] = table->set ? table->queue[i] : i % QUEUES;
	request->indir_size = ENTRIES;
	request->key_size = KEY_BYTES;
	return 0;
}

static int set_table(struct nic *nic, struct ethtool_rxfh *request)
{
	__u32 context = request->rss_context, entries = request->indir_size;

	if (has("fixed-table") || (context && !has("contexts")))
		return EOPNOTSUPP;
	if (context == ETH_RXFH_CONTEXT_ALLOC)
		for (context = 1; context < CONTEXTS && nic->tables[context].set;)
			context++;
	if (context >= CONTEXTS || (entries && entries != ENTRIES) || request->key_size)
		return EINVAL;
	for (__u32 i = 0; i < entries; i++)
		if (request->rss_config[i] >= QUEUES)
			return EINVAL;
	for (__u32 at = 0; at < LOCATIONS; at++)
		if (context && !entries && nic->rules[at].context == context)
			return EBUSY;
	note("table", context, request, sizeof(*request) + entries * sizeof(__u32));
	nic->tables[context] = (struct table){ .set = entries != 0 };
	memcpy(nic->tables[context].queue, request->rss_config, entries * sizeof(__u32));
	request->rss_context = context;
	return 0;
}

static int kernel(int fd, struct ifreq *ifreq)
{
	return syscall(SYS_ioctl, fd, SIOCETHTOOL, ifreq) ? errno : 0;
}

static int answer(struct nic *nic, int fd, struct ifreq *ifreq)
{
	void *request = ifreq->ifr_data;
	struct ethtool_value *value = request;
	struct ethtool_gfeatures *features = request;
	__u32 blocks = value->cmd == ETHTOOL_GFEATURES ? features->size : 0;
	int error;

	switch (value->cmd) {
	case ETHTOOL_GFLAGS:
		error = kernel(fd, ifreq);
		value->data |= nic->ntuple;
		return error;
	case ETHTOOL_SFLAGS:
		nic->ntuple = value->data & ETH_FLAG_NTUPLE;
		if (!nic->ntuple)
			memset(nic->rules, 0, sizeof(nic->rules));
		value->data &= ~ETH_FLAG_NTUPLE;
		return kernel(fd, ifreq);
	case ETHTOOL_GFEATURES:
		error = kernel(fd, ifreq);
		for (__u32 i = 0; i < blocks && !has("no-ntuple"); i++)
			features->features[i].available = ~0;
		return error;
	case ETHTOOL_GRXRINGS:
		((struct ethtool_rxnfc *)request)->data = QUEUES;
		return 0;
	case ETHTOOL_GRXCLSRLCNT:
	case ETHTOOL_GRXCLSRLALL:
		return list(nic, request);
	case ETHTOOL_SRXCLSRLINS:
		return insert(nic, request);
	case ETHTOOL_GRXCLSRULE:
	case ETHTOOL_SRXCLSRLDEL:
		return get_or_delete(nic, request);
	case ETHTOOL_GRSSH:
		return get_table(nic, request);
	case ETHTOOL_SRSSH:
		return set_table(nic, request);
	default:
		return kernel(fd, ifreq);
	}
}

int ioctl(int fd, unsigned long command, ...)
{
	struct nic nic = { 0 };
	va_list arguments;

	va_start(arguments, command);
	struct ifreq *ifreq = va_arg(arguments, struct ifreq *);
	va_end(arguments);
	if (command != SIOCETHTOOL || strcmp(ifreq->ifr_name, "in0"))
		return syscall(SYS_ioctl, fd, command, ifreq);

	int state = open(getenv("MODEL_STATE"), O_RDWR | O_CLOEXEC);

	if (flock(state, LOCK_EX) || pread(state, &nic, sizeof(nic), 0) < 0)
		abort();

	int error = answer(&nic, fd, ifreq);

	if (pwrite(state, &nic, sizeof(nic), 0) != sizeof(nic))
		abort();
	close(state);
	errno = error;
	return -!!error;
}
