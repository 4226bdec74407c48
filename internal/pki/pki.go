// Package pki makes the certificates of managers and nodes. Their keys are files that outlive restarts.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/bobbin-run/bobbin/internal/atomicfile"
)

const (
	lifetime = 20 * 365 * 24 * time.Hour
	// clockSkew lets a host whose clock is behind accept a new certificate.
	clockSkew = 24 * time.Hour
)

// ErrDamaged is wrapped by the error for a file that holds no certificate with its key.
var ErrDamaged = errors.New("is damaged")

// SelfSigned loads the certificate and key in a PEM file, which it makes the first time.
func SelfSigned(path, name string) (tls.Certificate, error) {
	text, err := atomicfile.ReadOrCreate(path, func() ([]byte, error) {
		template := newTemplate(name)
		template.IsCA, template.KeyUsage = true, x509.KeyUsageCertSign|x509.KeyUsageDigitalSignature
		return sign(template, nil)
	})
	if err != nil {
		return tls.Certificate{}, err
	}
	certificate, err := tls.X509KeyPair(text, text)
	if err != nil {
		return certificate, fmt.Errorf("%s %w: %w", path, ErrDamaged, err)
	}
	return certificate, nil
}

// Issue returns a server certificate for some host names and addresses.
func Issue(ca tls.Certificate, hosts []string) (tls.Certificate, error) {
	template := newTemplate("Bobbin manager")
	template.KeyUsage, template.ExtKeyUsage = x509.KeyUsageDigitalSignature, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if host != "" {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	text, err := sign(template, &ca)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(text, text)
}

// PEM returns a certificate without its key.
func PEM(certificate tls.Certificate) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Certificate[0]}))
}

func newTemplate(name string) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: now.Add(-clockSkew), NotAfter: now.Add(lifetime),
		BasicConstraintsValid: true,
	}
}

// sign returns a new key and its certificate in PEM. Without a CA, the key signs for itself.
func sign(template *x509.Certificate, ca *tls.Certificate) ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	parent, signer := template, any(key)
	if ca != nil {
		parent, signer = ca.Leaf, ca.PrivateKey
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})...), nil
}
