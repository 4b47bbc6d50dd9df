/* SPDX-License-Identifier: MIT OR Apache-2.0 */

/* The weft provider's names for fi_set_val and fi_get_val. See fi_weft(7). */

#ifndef FI_EXT_WEFT_H
#define FI_EXT_WEFT_H

/*
 * On a domain, an int: how its endpoints leave their peers when they close.
 * The name is bit 31, which marks a provider's own, then 0x3ef << 16, then 1.
 */
#define FI_WEFT_VAL_DISCONNECT (-0x7fffffff - 1 + (0x3ef << 16) + 1)

#define FI_WEFT_DISCONNECT_FORCE 0
#define FI_WEFT_DISCONNECT_NOTIFY 1

#endif
