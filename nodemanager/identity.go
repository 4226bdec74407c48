package nodemanager

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"path/filepath"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/container/containerd"
	"github.com/bobbin-run/bobbin/internal/atomicfile"
	"github.com/bobbin-run/bobbin/internal/pki"
)

// identity is what a node is and has.
type identity struct {
	hello *v1.Hello
	// certificate is what the node shows its peers.
	certificate tls.Certificate
	devices     []string
}

func identify(config Config, runtime *containerd.Runtime) (self identity, err error) {
	if self.certificate, err = pki.SelfSigned(filepath.Join(config.Dir, "node.pem"), config.Name); err != nil {
		return self, err
	}
	if self.devices, err = runtime.Devices(config.GPUKind); err != nil {
		return self, fmt.Errorf("cannot list the devices of kind %s: %w", config.GPUKind, err)
	}
	config.Capacity.Gpus = int64(len(self.devices))
	instance, err := atomicfile.ReadOrCreate(filepath.Join(config.Dir, "instance"), func() ([]byte, error) { return []byte(rand.Text()), nil })
	self.hello = &v1.Hello{
		Protocol: v1.Protocol, Name: config.Name, Instance: string(instance), Capacity: config.Capacity,
		Rack: config.Rack, Labels: config.Labels, BridgeProblem: runtime.BridgeProblem(),
		Peer: &v1.Peer{Node: config.Name, Address: config.Address, CertificateSha256: client.Fingerprint(self.certificate.Certificate[0])},
	}
	return self, err
}
