package containerd

import (
	"context"
	"io"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// parallelLayers is Docker's default, which registries expect.
const parallelLayers = 3

// ResolveImage returns the digest that ref names now. It always asks the registry, so it also shows
// that the user has access.
func (r *Runtime) ResolveImage(ctx context.Context, ref string, reg Registry) (digest string, err error) {
	named, resolver, err := reg.open(ref)
	if err != nil {
		return "", err
	}
	root, err := resolve(ctx, resolver, named)
	return root.Digest.String(), err
}

func resolve(ctx context.Context, resolver remotes.Resolver, named reference.Named) (ocispec.Descriptor, error) {
	return ask(ctx, named, func(ctx context.Context) (ocispec.Descriptor, error) {
		_, root, err := resolver.Resolve(ctx, named.String())
		return root, err
	})
}

// PullImage installs the image with that digest from ref's repository, under a name and for one user.
// It returns the size of the unpacked layers. Both callbacks may be nil, and count the packed layers
// that the user lacks; an error from room ends the pull before any of them is fetched. Then room
// is asked again, with their unpacked sizes added, before each is unpacked.
func (r *Runtime) PullImage(ctx context.Context, name, ref, imageDigest, user string, reg Registry,
	progress func(done, total int64), room func(total int64) error,
) (diskBytes int64, err error) {
	named, resolver, err := reg.open(ref)
	if err != nil {
		return 0, err
	}
	pinned, err := reference.WithDigest(reference.TrimNamed(named), digest.Digest(imageDigest))
	if err != nil {
		return 0, failure.Errorf(v1.Failure_BAD_SOURCE, "the image's digest is not valid")
	}
	root, err := resolve(ctx, resolver, pinned)
	if err != nil {
		return 0, err
	}
	fetcher, err := resolver.Fetcher(ctx, pinned.String())
	if err != nil {
		return 0, registryError(named, err)
	}
	return r.install(ctx, name, user, func(ctx context.Context, in *installation) (int64, error) {
		p := &pull{in: in, image: named, fetcher: fetcher}
		manifest, config, err := readImage(ctx, p, root)
		if err != nil {
			return 0, err
		}
		layers, err := in.plan(ctx, manifest, config)
		if err != nil {
			return 0, err
		}
		for _, l := range layers {
			if !l.present {
				p.total += l.blob.Size
			}
		}
		in.budget.room = room
		if err := in.budget.add(p.total, 0); err != nil {
			return 0, err
		}
		p.done, p.progress = 0, progress
		if err := p.fetchAndUnpack(ctx, layers); err != nil {
			return 0, err
		}
		return in.publish(ctx, manifest, layers)
	})
}

type pull struct {
	in      *installation
	image   reference.Named
	fetcher remotes.Fetcher

	mu          sync.Mutex
	done, total int64
	progress    func(done, total int64)
}

// ReaderAt fetches a manifest or configuration when it is first read.
func (p *pull) ReaderAt(ctx context.Context, blob ocispec.Descriptor) (content.ReaderAt, error) {
	if p.in.store.check(blob) != nil {
		if err := p.fetch(ctx, blob); err != nil {
			return nil, err
		}
	}
	return p.in.store.ReaderAt(ctx, blob)
}

// fetchAndUnpack unpacks each layer while later ones are fetched.
func (p *pull) fetchAndUnpack(ctx context.Context, layers []layer) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(1 + parallelLayers)
	fetched := make([]chan struct{}, len(layers))
	for i := range fetched {
		fetched[i] = make(chan struct{})
	}
	group.Go(func() error {
		for i, l := range layers {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-fetched[i]:
			}
			if err := p.in.unpack(ctx, l); err != nil {
				return err
			}
		}
		return nil
	})
	for i, l := range layers {
		group.Go(func() (err error) {
			if !l.present {
				err = p.fetch(ctx, l.blob)
			}
			if err == nil {
				close(fetched[i])
			}
			return err
		})
	}
	return group.Wait()
}

func (p *pull) fetch(ctx context.Context, blob ocispec.Descriptor) error {
	if err := blob.Digest.Validate(); err != nil {
		return notAnImage(err)
	}
	// A descriptor's own URLs would be fetched past the Transport.
	blob = ocispec.Descriptor{MediaType: blob.MediaType, Digest: blob.Digest, Size: blob.Size}
	_, err := ask(ctx, p.image, func(ctx context.Context) (none struct{}, err error) {
		body, err := p.fetcher.Fetch(ctx, blob)
		if err != nil {
			return none, err
		}
		defer body.Close()
		counted := &countingReader{Reader: io.LimitReader(body, blob.Size), pull: p}
		if err = content.WriteBlob(ctx, p.in.store, blob.Digest.String(), counted, blob); err != nil {
			p.advance(-counted.read)
		}
		return none, err
	})
	return err
}

func (p *pull) advance(bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.done += bytes; p.progress != nil && bytes > 0 {
		p.progress(p.done, p.total)
	}
}

type countingReader struct {
	io.Reader
	pull *pull
	read int64
}

func (c *countingReader) Read(buf []byte) (int, error) {
	n, err := c.Reader.Read(buf)
	c.read += int64(n)
	c.pull.advance(int64(n))
	return n, err
}
