"""The steps that must be atomic, in Lua.

Each takes the stream and its group's attempts hash as keys, then the group and the consumer.
The hash maps an entry's id to `<failed attempts> <due, in epoch ms>`, and has the field
`<id>:alone` while that entry runs alone. Redis's own delivery count also rises when a worker
dies; the difference between the two is the number of crashes.
"""

# Owns the entries that no worker holds, so that renewing or leaving cannot touch them.
WAITING = "waiting-retries"

_PRELUDE = f"""
local stream, attempts, group, consumer = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
local function is_mine(id)
  local pending = redis.pcall('XPENDING', stream, group, id, id, 1, consumer)
  return pending[1] ~= nil
end
local function park(id, ...)
  return redis.call('XCLAIM', stream, group, '{WAITING}', 0, id, 'JUSTID', ...)
end
"""

# Returns {id, fields, crashes, failed attempts, crashed alone} per entry; no fields if trimmed.
RECLAIM = (
    _PRELUDE
    + """
local idle, limit, time, found = tonumber(ARGV[3]), ARGV[4], now(), {}
for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', idle, '-', '+', limit)) do
  local id, deliveries = pending[1], pending[4]
  local failed, due = string.match(redis.call('HGET', attempts, id) or '0 0', '(%d+) (%d+)')
  if tonumber(due) > time then
    park(id, 'IDLE', math.max(idle - (due - time), 0))
  else
    local entry = redis.call('XCLAIM', stream, group, consumer, 0, id)[1]
    if entry then
      local alone = redis.call('HEXISTS', attempts, id .. ':alone')
      table.insert(found, {id, entry[2], math.max(deliveries - failed, 0), tonumber(failed), alone})
    else
      redis.call('XACK', stream, group, id)
      redis.call('HDEL', attempts, id, id .. ':alone')
      table.insert(found, {id, {}, 0, 0, 0})
    end
  end
end
return found
"""
)

# Returns 0 if the entry has been trimmed from the stream.
RETRY = (
    _PRELUDE
    + """
local id, failed, delay, idle = ARGV[3], ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
if not is_mine(id) then return 1 end
if #redis.call('XRANGE', stream, id, id) == 0 then return 0 end
redis.call('HSET', attempts, id, string.format('%d %d', failed, now() + delay))
park(id, 'IDLE', math.max(idle - delay, 0), 'RETRYCOUNT', failed)
return 1
"""
)

# Returns the ids that are no longer this consumer's.
RENEW = (
    _PRELUDE
    + """
local lost = {}
for i = 3, #ARGV do
  local id = ARGV[i]
  if not is_mine(id) then
    table.insert(lost, id)
  elseif #redis.call('XRANGE', stream, id, id) > 0 then
    redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID')
  end
end
return lost
"""
)

# Makes this consumer's entries due at once, as if they had never been delivered to it.
LEAVE = (
    _PRELUDE
    + """
local mine = redis.pcall('XPENDING', stream, group, '-', '+', 1000000000, consumer)
if mine.err then return end
for _, pending in ipairs(mine) do
  redis.call('HDEL', attempts, pending[1] .. ':alone')
  park(pending[1], 'TIME', 1, 'RETRYCOUNT', math.max(pending[4] - 1, 0))
end
redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer)
"""
)

# Makes an acknowledged entry pending again for this group alone. Returns 0 if it cannot:
# the entry or the group is gone, or a worker has yet to acknowledge it.
REVIVE = (
    _PRELUDE
    + """
local id = ARGV[3]
local pending = redis.pcall('XPENDING', stream, group, id, id, 1)
if pending.err or pending[1] or #redis.call('XRANGE', stream, id, id) == 0 then return 0 end
redis.call('HDEL', attempts, id, id .. ':alone')
return #park(id, 'FORCE', 'TIME', 1, 'RETRYCOUNT', 0)
"""
)


def keys(stream: str, group: str) -> tuple[str, str]:
    return stream, f"{stream}:attempts:{group}"
