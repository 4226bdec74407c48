package fetch

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"strconv"

	"github.com/bobbin-run/bobbin/api/client"
	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// PublishRequest asks for a stage's outputs to be copied from the manager to their target.
type PublishRequest struct {
	Job         string
	Manager     client.Config
	Publication *v1.Publication
	Credential  *v1.Credential
}

const successMarker = "_SUCCESS"

// target is a place that outputs are published to. Names are those directly under it.
type target interface {
	// visit may give a name more than once.
	visit(ctx context.Context, each func(name string) error) error
	// remove durably removes all under the names, which need not exist.
	remove(ctx context.Context, names map[string]bool) error
	write(ctx context.Context, name string, archive io.Reader) error
	// commit makes all that was written durable, and then the marker.
	commit(ctx context.Context) error
	close()
}

// Publish writes each part to TARGET/INDEX/, and _SUCCESS last. Its error is a *failure.Error.
func (f *Fetcher) Publish(ctx context.Context, r PublishRequest, meter *Meter) error {
	s, err := f.newSession(r.Job, r.Publication.GetTarget().GetTo(), r.Credential, meter)
	if err != nil {
		return err
	}
	if err := s.publish(ctx, r); err != nil {
		return s.explain(err, false)
	}
	return nil
}

func (s *session) publish(ctx context.Context, r PublishRequest) (err error) {
	var to target
	switch s.source.Kind {
	case source.S3:
		to, err = s.openBucketTarget()
	case source.File:
		to, err = s.openDirectoryTarget()
	default:
		err = badSource("outputs can be published only to s3:// and file://")
	}
	if err != nil {
		return err
	}
	defer to.close()
	if err := makeWay(ctx, to, r.Publication); err != nil {
		return err
	}
	var total int64
	for _, part := range r.Publication.GetParts() {
		total += part.GetBlob().GetSize()
	}
	s.meter.start(total)
	for _, part := range r.Publication.GetParts() {
		if err := s.publishPart(ctx, to, r.Manager, part); err != nil {
			return fmt.Errorf("the output of task %d: %w", part.GetIndex(), err)
		}
	}
	return to.commit(ctx)
}

var resultName = regexp.MustCompile(`^(0|[1-9][0-9]*|` + successMarker + `)$`)

// makeWay removes an earlier result if it may, and never anything that a result does not consist of.
func makeWay(ctx context.Context, to target, p *v1.Publication) error {
	// An earlier attempt can have written only these. It may have ended before it looked at the target.
	own := map[string]bool{successMarker: true}
	for _, part := range p.GetParts() {
		own[strconv.Itoa(int(part.GetIndex()))] = true
	}
	stale := map[string]bool{}
	err := to.visit(ctx, func(name string) error {
		if !p.GetTarget().GetOverwrite() && (!p.GetResumed() || !own[name]) {
			return badSource("the target is not empty (it has %q): publish elsewhere, or set overwrite: true", name)
		}
		if resultName.MatchString(name) {
			stale[name] = true
		}
		return nil
	})
	if err == nil && stale[successMarker] {
		err = to.remove(ctx, map[string]bool{successMarker: true})
	}
	if err != nil || len(stale) == 0 {
		return err
	}
	return to.remove(ctx, stale)
}

func (s *session) publishPart(ctx context.Context, to target, manager client.Config, part *v1.Publication_Part) error {
	if part.GetBlob().GetSha256() == "" {
		// The task wrote nothing.
		return nil
	}
	blob, err := s.openBlob(ctx, manager, part.GetBlob().GetSha256())
	if err != nil {
		return err
	}
	defer blob.Close()
	in := newDigester(blob)
	if err = to.write(ctx, strconv.Itoa(int(part.GetIndex())), in); err == nil {
		_, err = io.Copy(io.Discard, in)
	}
	if want, digest := "sha256:"+part.GetBlob().GetSha256(), in.finish(); digest != "" && digest != want {
		return wrongDigest(want, digest)
	}
	return err
}
