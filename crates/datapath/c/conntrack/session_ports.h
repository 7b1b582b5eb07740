/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The reserve of a pool of ports, which is shared as that of a table: see session_room.h.
 *
 * Ports count from the pool's first. Of each `period` of them, the last eight are reserved, and each
 * owner may use one pair of those.
 */
#pragma once

#include "session_room.h"

#define SESSION_RESERVED_PORTS 8

tp_inline bool session_port_is_reserved(u32 port, u32 period)
{
	return port % period >= period - SESSION_RESERVED_PORTS;
}

/* The first of the owner's pair, in the period that `port` is in. It may lie beyond the pool. */
tp_inline u32 session_reserved_pair(u32 port, u32 period, u64 owner)
{
	u32 group = port / period;

	return (group + 1) * period - SESSION_RESERVED_PORTS + 2 * session_member(owner, group);
}
