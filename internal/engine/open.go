package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"runtime"
	"slices"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// open makes a communicator of a group, which it takes over. All the group's
// members call it. With an error, it is good only for Shrink and Close.
func (n *node) open(ctx context.Context, group *control.Group, parent *Comm, id uint64) (*Comm, error) {
	n.users.Add(1)
	s := surveyOf(group)
	s.Algo, s.Reproducible = n.algo, n.reproducible
	c := &Comm{
		node: n, group: group, id: id, rank: group.Rank(), size: group.Size(),
		sharesRuntime: s.sameProcess || runtime.GOMAXPROCS(0) == 1,
	}
	var mates []int
	if parent == nil {
		c.homeCPU, mates = s.home(c.rank, n.cpus)
	} else {
		// The ranks that are not members still take up cores.
		s.Ranks, s.Cores, c.sharesRuntime, c.homeCPU = parent.ranks, parent.cores, parent.sharesRuntime, parent.homeCPU
	}
	c.ranks, c.cores, c.layout = s.Ranks, s.Cores, sched.NewLayout(s.Job)
	c.crowded, c.flagSpins, c.pollSpins = c.layout.Oversubscribed(), flagSpins, pollSpins
	if c.crowded {
		c.flagSpins, c.pollSpins = 1, 0
	}
	c.links = newLinks(c)
	c.executor.driver, c.executor.programs = c.newDriver(), map[programKey]*program{}
	c.collectives.comm, c.collectives.run, c.collectives.exclusive = c, c.executor.collective, true
	group.Attach(witness{c})

	err := c.seat(ctx, s)
	for seat, rank := range c.executor.seats {
		if slices.Contains(mates, rank) {
			c.executor.mates = append(c.executor.mates, seat)
		}
	}
	if err == nil && parent == nil && n.algo != "" && !c.layout.Runs(n.algo) {
		err = &transport.SettingError{Name: "WEFT_ALGO", Value: n.algo, Err: errors.New(
			"this job cannot use it: the shared algorithms need all ranks on one host with shm, the host- ones need " +
				"several hosts with shm, and WEFT_REPRODUCIBLE needs direct, star, shared, shared-star or shared-split")}
	}
	if err != nil && ctx.Err() != nil {
		group.Abort(err)
	}
	return c, err
}

// whole closes a communicator that failed to open.
func whole(c *Comm, err error) (*Comm, error) {
	if err != nil && c != nil {
		_ = c.Close() // err says more
		return nil, err
	}
	return c, err
}

// seat gives each host's ranks a board. Sharing is proved by trying it: where
// any rank of a host fails, that host goes without, and every rank learns so.
func (c *Comm) seat(ctx context.Context, s survey) error {
	switch {
	case s.isolated < 0 || c.size == 1 || c.layout.OneRegion():
	case s.hosts > 1:
		return c.needsNetwork(s, fmt.Sprintf("the job spans %d hosts", s.hosts))
	default:
		return c.needsNetwork(s, "some ranks do not use shm")
	}
	if !c.layout.SharesMemory() {
		// Still meet, so that a fast rank's early exit cannot fail a slow one's start.
		_, err := c.compare(ctx, nil)
		return err
	}
	x := &c.executor
	seats, seat := c.layout.ShmGroup(c.rank)
	b, failures, err := c.shareBoard(ctx, seats, seat)
	if err != nil {
		return err
	}
	for _, rank := range slices.Sorted(maps.Keys(failures)) {
		host, cause := s.Seats[rank].Host, fmt.Sprintf("rank %d cannot share memory: %s", rank, failures[rank])
		if s.isolated >= 0 {
			err = c.needsNetwork(s, cause)
		} else if !s.NoShm[host] && c.rank == seats[0] && host == s.Seats[c.rank].Host {
			c.node.log.Warn("this host's ranks will exchange messages in place of sharing memory, which is slower", "cause", cause)
		}
		s.NoShm[host] = true
	}
	if len(failures) == 0 {
		x.board, x.seats, x.seat = b, seats, seat
		return nil
	}
	if err != nil {
		return err
	}
	// With other islands the boards change size, so all start again.
	c.layout = sched.NewLayout(s.Job)
	return c.seat(ctx, s)
}

func (c *Comm) needsNetwork(s survey, why string) error {
	return &transport.SettingError{Name: "WEFT_TRANSPORT", Value: c.node.transports, Err: fmt.Errorf(
		"%s, but rank %d on %s has no transport besides shm; add socket", why, s.isolated, c.group.Host(s.isolated))}
}

// shareBoard has the first seat make a segment and the others fetch it. It
// returns the reasons of all the job's ranks that could not.
func (c *Comm) shareBoard(ctx context.Context, seats []int, seat int) (*hostshm.Region, map[int][]byte, error) {
	room := c.layout.Room()
	geometry := hostshm.Geometry{
		Ranks: len(seats),
		Slots: room.Slots, SlotBytes: room.SlotBytes,
		Stagings: room.Stagings, LockstepStagings: room.LockstepStagings, StagingBytes: room.StagingBytes,
	}
	c.attempts++
	key := c.group.Key(fmt.Sprintf("board %d %d", seats[0], c.attempts))

	var (
		segment *shmem.Segment
		bell    *shmem.Bell
		offer   io.Closer
		failure error
	)
	if len(seats) > 1 {
		bell, failure = shmem.NewBell(key, seat)
	}
	if bell != nil && seat == 0 {
		if segment, failure = shmem.Create(geometry.Size()); failure == nil {
			offer, failure = shmem.Offer(key, segment)
		}
	}
	failures, err := c.compare(ctx, failure)
	if err == nil && len(failures) == 0 {
		if seat > 0 {
			segment, failure = shmem.Fetch(ctx, key, geometry.Size())
		}
		failures, err = c.compare(ctx, failure)
	}
	if offer != nil {
		_ = offer.Close() // every seat has fetched, or has given up
	}
	if err == nil && len(failures) == 0 && segment != nil {
		return hostshm.New(geometry, seat, segment, bell), nil, nil
	}
	if bell != nil {
		_ = bell.Close() // never used
	}
	if segment != nil {
		_ = segment.Close()
	}
	return nil, failures, err
}

// compare tells every rank which ranks have a failure, and what it is.
func (c *Comm) compare(ctx context.Context, failure error) (map[int][]byte, error) {
	const longest = 200
	var note []byte
	if failure != nil {
		note = []byte(failure.Error())
	}
	return c.group.Exchange(ctx, note[:min(len(note), longest)])
}
