#include "launcher/rpc/tls.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

constexpr int kDay = 24 * 60 * 60;

void require(bool succeeded) {
  if (!succeeded) throw Error("OpenSSL could not make the job's certificate");
}

template <typename Write>
std::string pem_of(const Write& write) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> memory(BIO_new(BIO_s_mem()), BIO_free);
  require(write(memory.get()) == 1);
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(memory.get(), &text));
  return {text, size};
}

}  // namespace

void add_certificate(Endpoint& endpoint) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> owner(X509_new(), X509_free);
  const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> names(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name,
                          (std::string("DNS:") + kTlsName).c_str()),
      X509_EXTENSION_free);
  require(key && owner && names);
  X509* certificate = owner.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -kDay);  // Hosts' clocks differ.
  X509_time_adj_ex(X509_getm_notAfter(certificate), /*offset_day=*/3650, 0, nullptr);
  X509_NAME* subject = X509_get_subject_name(certificate);
  X509_NAME_add_entry_by_txt(subject, "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(kTlsName), -1, -1, 0);
  X509_set_issuer_name(certificate, subject);
  X509_set_pubkey(certificate, key.get());
  X509_add_ext(certificate, names.get(), -1);
  require(X509_sign(certificate, key.get(), EVP_sha256()) > 0);

  endpoint.certificate = pem_of([&](BIO* to) { return PEM_write_bio_X509(to, certificate); });
  endpoint.key = pem_of([&](BIO* to) {
    return PEM_write_bio_PrivateKey(to, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
}

}  // namespace shardwright::internal
