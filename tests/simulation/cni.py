"""Calico's IPAM plugin on one node, a request at a time and in its order."""

import asyncio
import ipaddress
from contextlib import suppress
from functools import cache

from ipamgc.core.model import ObjectKind
from ipamgc.errors import ConflictError
from tests.lab import world

BLOCK, HANDLE, AFFINITY = ObjectKind.BLOCK, ObjectKind.HANDLE, ObjectKind.AFFINITY


class CniError(Exception):
    """The pool is full, or the plugin was killed between two requests."""


@cache
def addresses_of(cidr):
    return [str(address) for address in ipaddress.ip_network(cidr)]


def bookings_of(item):
    """Attributes by address."""
    spec = item.spec if item else {"allocations": ()}
    return {
        addresses_of(spec["cidr"])[ordinal]: spec["attributes"][index]
        for ordinal, index in enumerate(spec["allocations"])
        if index is not None
    }


def all_bookings(cluster):
    blocks = cluster.items[ObjectKind.BLOCK].values()
    return {ip: held for block in blocks for ip, held in bookings_of(block).items()}


def without(spec, ordinals):
    held = [None if i is None or o in ordinals else i for o, i in enumerate(spec["allocations"])]
    order = sorted(set(held) - {None})
    return {
        **spec,
        "allocations": [None if index is None else order.index(index) for index in held],
        "attributes": [spec["attributes"][index] for index in order],
        "unallocated": [*spec["unallocated"], *ordinals],
        "sequenceNumber": spec["sequenceNumber"] + 1,
    }


class Cni:
    def __init__(self, machine, cidrs):
        self._machine, self._node, self._cluster = machine, machine.name, machine.cluster
        self._cidrs, self._chance, self._lock = cidrs, machine.chance, asyncio.Lock()

    async def _do(self, request, *arguments):
        # Others may get in before any request, though not before every one: waiting costs time.
        if (delay := self._chance.random() - 0.6) > 0:
            await asyncio.sleep(delay / 4)
        if self._chance.happens("killed plugin") or not self._machine.connected:
            raise CniError("killed, or cut off")
        return request(*arguments)

    async def _get(self, kind, name):
        """Any read finishes a tombstone."""
        item = await self._do(self._cluster.read, kind, name)
        if item and item.record.deleted:
            return await self._do(self._cluster.replace, kind, item, None)
        return item

    async def _change(self, kind, item, **fields):
        return await self._do(self._cluster.replace, kind, item, {**item.spec, **fields})

    async def _delete(self, kind, item):
        item = await self._change(kind, item, deleted="true" if kind is AFFINITY else True)
        with suppress(ConflictError):
            await self._do(self._cluster.replace, kind, item, None)

    async def _despite_conflicts(self, attempt, *arguments):
        for _ in range(100):
            with suppress(ConflictError):
                return await attempt(*arguments)
        raise CniError("too many conflicts")

    async def _own_block(self, affinity):
        cidr = affinity.spec["cidr"]
        block = await self._get(BLOCK, world.name_of(cidr))
        if block and block.record.host != self._node:
            return await self._delete(AFFINITY, affinity)
        if block is None or affinity.record.state != "confirmed":
            affinity = await self._change(AFFINITY, affinity, state="pending")
            if block:
                block = await self._change(
                    BLOCK, block, sequenceNumber=block.spec["sequenceNumber"] + 1
                )
            else:
                spec = world.empty_block(cidr, f"host:{self._node}")["spec"]
                spec["sequenceNumber"] += int(asyncio.get_running_loop().time() * 1e9)
                block = await self._do(self._cluster.create, BLOCK, world.name_of(cidr), spec)
            await self._change(AFFINITY, affinity, state="confirmed")
        return block

    async def _block_with_room(self):
        items = self._cluster.items
        for affinity in [a for a in items[AFFINITY].values() if a.record.node == self._node]:
            if affinity.record.deleted:
                await self._get(AFFINITY, affinity.record.name)
            elif (block := await self._own_block(affinity)) and block.spec["unallocated"]:
                return block
        if free := [cidr for cidr in self._cidrs if world.name_of(cidr) not in items[BLOCK]]:
            claim = world.affinity(self._chance.choice(free), self._node, "pending")
            name = claim["metadata"]["name"]
            affinity = await self._do(self._cluster.create, AFFINITY, name, claim["spec"])
            return await self._own_block(affinity) or await self._block_with_room()
        for name in [name for name, block in items[BLOCK].items() if block.spec["unallocated"]]:
            if (block := await self._get(BLOCK, name)) and block.spec["unallocated"]:
                return block
        raise CniError("the pool is full")

    async def _count(self, handle, cidr, change):
        item = await self._get(HANDLE, handle)
        counts = dict(item.spec["block"]) if item else {}
        counts[cidr] = counts.get(cidr, 0) + change
        counts = {key: count for key, count in counts.items() if count > 0}
        if item:
            await (
                self._change(HANDLE, item, block=counts) if counts else self._delete(HANDLE, item)
            )
        elif counts:
            spec = {"handleID": handle, "block": counts, "deleted": False}
            await self._do(self._cluster.create, HANDLE, handle, spec)

    async def add(self, handle, secondary):
        async def attempt():
            block = await self._block_with_room()
            spec = {k: v.copy() if isinstance(v, list | dict) else v for k, v in block.spec.items()}
            ordinal, cidr = spec["unallocated"][0], spec["cidr"]
            world.book(spec, ordinal, {"handle_id": handle, "secondary": secondary})
            await self._despite_conflicts(self._count, handle, cidr, +1)
            if self._chance.happens("pause before booking"):
                await asyncio.sleep(self._chance.uniform(10, 40))
            try:
                await self._do(self._cluster.replace, BLOCK, block, spec)
            except ConflictError:
                await self._despite_conflicts(self._count, handle, cidr, -1)
                raise
            return addresses_of(cidr)[ordinal]

        async with self._lock:
            return await self._despite_conflicts(attempt)

    async def delete(self, handle):
        async def free(cidr):
            block = await self._get(BLOCK, world.name_of(cidr))
            mine = [ip for ip, held in bookings_of(block).items() if held["handle_id"] == handle]
            if mine:
                spec = without(block.spec, [addresses_of(cidr).index(ip) for ip in mine])
                if spec["attributes"] or spec.get("affinity"):
                    await self._do(self._cluster.replace, BLOCK, block, spec)
                else:
                    await self._delete(BLOCK, block)
            return len(mine)

        async with self._lock:
            item = await self._despite_conflicts(self._get, HANDLE, handle)
            for cidr in item.spec["block"] if item else ():
                if freed := await self._despite_conflicts(free, cidr):
                    await self._despite_conflicts(self._count, handle, cidr, -freed)
